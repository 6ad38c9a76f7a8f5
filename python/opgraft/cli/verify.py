"""`opgraft verify`: compares an op with its reference, or a model with its original."""

import argparse
from pathlib import Path

from opgraft._core import Error
from opgraft.cli.common import Result, add_library_option, load_libraries, name_and_value
from opgraft.cli.inputs import add_input_options, model_inputs
from opgraft.graph.files import load_model
from opgraft.tools.verifier.isolated import verify_op_in_child
from opgraft.tools.verifier.model import verify_model
from opgraft.tools.verifier.model_report import ModelReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="MODEL|OP", help="an ONNX file, or an op's name")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")
    add_library_option(parser)
    model = parser.add_argument_group("for a model")
    model.add_argument(
        "--original", type=Path, metavar="MODEL", help="by default the model's standard form"
    )
    model.add_argument("--tolerance", type=float, help="the largest relative error that passes")
    add_input_options(model)
    op = parser.add_argument_group("for an op")
    op.add_argument(
        "--attribute", action="append", default=[], metavar="NAME=VALUE", help="fix an attribute"
    )
    op.add_argument(
        "--rounds", type=int, default=3, help="each round tries every type and kind of shape"
    )
    op.add_argument("--seed", type=int, default=0)
    op.add_argument("--case", help="replay the case that a report has printed")


def run(args: argparse.Namespace) -> Result:
    path = Path(args.subject)
    is_model = path.is_file() or not args.subject.replace("::", "_").isidentifier()
    others = ("attribute", "case") if is_model else ("original", "tolerance", "input", "shapes")
    if wrong := [name for name in others if getattr(args, name)]:
        raise Error(f"--{wrong[0]} is not for {'a model' if is_model else 'an op'}")
    if is_model:
        inputs = model_inputs(args, load_model(path))
        load_libraries(args)
        report = verify_model(path, inputs, original=args.original, tolerance=args.tolerance)
    else:
        report = verify_op_in_child(
            args.subject,
            [str(each) for each in args.library],
            attributes=dict(map(name_and_value, args.attribute)),
            rounds=args.rounds,
            seed=args.seed,
            case=args.case,
        )
    if args.html:
        report.save_html(args.html)
    has_only_run = isinstance(report, ModelReport) and report.has_nothing_to_compare
    return Result(report.to_dict(), str(report), not (report.passed or has_only_run))
