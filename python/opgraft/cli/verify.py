"""`opgraft verify`: compares an op with its reference, or a model with its original."""

import argparse
from collections.abc import Callable
from pathlib import Path

from opgraft._core import Error
from opgraft.cli.common import Result, add_library_option, load_libraries, name_and_value
from opgraft.cli.inputs import add_input_options, model_inputs
from opgraft.graph.files import load_model
from opgraft.tools.verifier.isolated import verify_op_in_child
from opgraft.tools.verifier.model import verify_model
from opgraft.tools.verifier.model_report import ModelReport

_FOR_OPS = ("attribute", "choices", "extent", "range", "finite", "sanitize", "case")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="MODEL|OP", help="an ONNX file, or an op's name")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")
    add_library_option(parser)
    parser.add_argument(
        "--tolerance", type=_tolerance,
        help="the largest relative error that passes; for an op also float32=1e-5,float16=...",
    )  # fmt: skip
    add_input_options(parser)
    model = parser.add_argument_group("for a model")
    model.add_argument(
        "--original", type=Path, metavar="MODEL", help="by default the model's standard form"
    )
    op = parser.add_argument_group("for an op")
    op.add_argument(
        "--attribute", action="append", default=[], metavar="NAME=VALUE", help="fix an attribute"
    )
    op.add_argument(
        "--choices", action="append", default=[], metavar="NAME=[VALUE,...]",
        help="the values to try for an attribute, as a JSON list",
    )  # fmt: skip
    op.add_argument(
        "--extent", action="append", default=[], metavar="[INPUT[.AXIS]=]MIN:MAX",
        help="bound the extents of one axis, of one input, or of all",
    )  # fmt: skip
    op.add_argument(
        "--range", action="append", default=[], metavar="INPUT=MIN:MAX",
        help="bound the values in an input",
    )  # fmt: skip
    op.add_argument("--finite", action="store_true", help="leave out NaN and the infinities")
    op.add_argument(
        "--sanitize", action="store_true", help="also run AddressSanitizer and compute-sanitizer"
    )
    op.add_argument(
        "--rounds", type=int, default=3, help="each round tries every type and kind of shape"
    )
    op.add_argument("--seed", type=int, default=0)
    op.add_argument("--case", help="replay the case that a report has printed")


def _tolerance(text: str) -> float | dict[str, float]:
    try:
        if "=" not in text:
            return float(text)
        return {name: float(x) for name, x in (each.split("=") for each in text.split(","))}
    except ValueError:
        message = f"expected a number or TYPE=NUMBER,..., got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _bounds(words: list[str], number: Callable[[str], float]) -> dict[str, list[float]]:
    bounds = {}
    for word in words:
        name, _, interval = word.rpartition("=")
        try:
            low, high = map(number, interval.split(":"))
        except ValueError:
            raise Error(f"expected NAME=MIN:MAX, got {word!r}") from None
        bounds[name] = [low, high]
    return bounds


def run(args: argparse.Namespace) -> Result:
    path = Path(args.subject)
    is_model = path.is_file() or not args.subject.replace("::", "_").isidentifier()
    others = _FOR_OPS if is_model else ("original", "shapes")
    if wrong := [name for name in others if getattr(args, name)]:
        raise Error(f"--{wrong[0]} is not for {'a model' if is_model else 'an op'}")
    if is_model:
        if isinstance(args.tolerance, dict):
            raise Error("--tolerance is one number for a model")
        inputs = model_inputs(args, load_model(path))
        load_libraries(args)
        report = verify_model(path, inputs, original=args.original, tolerance=args.tolerance)
    else:
        report = verify_op_in_child(
            args.subject,
            [str(each) for each in args.library],
            attributes=dict(map(name_and_value, args.attribute)),
            input_files=args.input,
            choices=dict(map(name_and_value, args.choices)),
            extents=_bounds(args.extent, int),
            ranges=_bounds(args.range, float),
            non_finite=not args.finite,
            tolerance=args.tolerance,
            sanitize=args.sanitize,
            rounds=args.rounds,
            seed=args.seed,
            case=args.case,
        )
    if args.html:
        report.save_html(args.html)
    has_only_run = isinstance(report, ModelReport) and report.has_nothing_to_compare
    return Result(report.to_dict(), str(report), not (report.passed or has_only_run))
