"""`opgraft graft`: replaces standard and third-party ONNX nodes with ops."""

import argparse
import collections
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import wrapt

from opgraft._core import Error
from opgraft.base.graft_policy import Decision
from opgraft.base.text import table
from opgraft.cli.common import (
    Result,
    add_model_arguments,
    add_ops_option,
    add_precision_options,
    load_libraries,
)
from opgraft.cli.inputs import add_input_options, model_inputs
from opgraft.cli.passes import save_result
from opgraft.graph.files import load_model
from opgraft.graph.graft import TARGETS, graft_model
from opgraft.graph.needs import foreign_names
from opgraft.runtimes.trt.build import BuildOptions

if TYPE_CHECKING:
    from opgraft.tools import measured_graft
else:
    measured_graft = wrapt.lazy_import("opgraft.tools.measured_graft")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, in_place=True)
    parser.add_argument("--target", choices=TARGETS, default=TARGETS[0], help="by default tensorrt")
    add_ops_option(parser)
    parser.add_argument(
        "--measure", action="store_true",
        help="time the model here, and make an optional replacement only if it is faster",
    )  # fmt: skip
    measuring = parser.add_argument_group("with --measure")
    add_input_options(measuring)
    add_precision_options(measuring)
    measuring.add_argument(
        "--device", choices=("cpu", "cuda"), help="for onnxruntime; by default a GPU if it has one"
    )
    measuring.add_argument("--threads", type=int, help="for onnxruntime: the number of CPU threads")


def _check_options(args: argparse.Namespace) -> None:
    for_runtime = {"--device": args.device, "--threads": args.threads}
    for_tensorrt = {f"--{args.precision}": args.precision}
    for_inputs = {"--input": args.input or None, "--shapes": args.shapes or None}
    for options, is_allowed, rule in (
        (for_inputs | for_runtime | for_tensorrt, args.measure, "goes with --measure"),
        (for_runtime, args.target == "onnxruntime", "is for --target onnxruntime"),
        (for_tensorrt, args.target == "tensorrt", "is for --target tensorrt"),
        ({"--ops": args.ops}, not args.measure, "leaves nothing for --measure to decide"),
    ):
        for flag, value in options.items():
            if value is not None and not is_allowed:
                raise Error(f"{flag} {rule}")
    if args.threads is not None and args.threads < 1:
        raise Error(f"--threads must be at least 1, got {args.threads}")


def run(args: argparse.Namespace) -> Result:
    _check_options(args)
    model = load_model(args.model)
    load_libraries(args)
    if args.measure:
        grafted, decisions = measured_graft.graft_measured(
            model,
            model_inputs(args, model),
            args.target,
            device=args.device,
            threads=args.threads,
            options=BuildOptions(embed=False, precision=args.precision),
        )
    else:
        grafted, decisions = graft_model(model, args.target, args.ops)
    save_result(grafted, args)
    count = sum(each.grafted for each in decisions)
    summary = f"{args.output}: grafted {count} and left {len(decisions) - count}, for {args.target}"
    foreign = foreign_names(grafted)
    data = {
        "output": str(args.output),
        "nodes": list(map(dataclasses.asdict, decisions)),
        "foreign": foreign,
    }
    lines = [describe(decisions), summary]
    if foreign:
        lines.append("The file still needs the libraries that define these nodes:")
        lines.append(table((kind, _first_of(names)) for kind, names in foreign.items()))
    return Result(data, "\n".join(filter(None, lines)))


def _first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def describe(decisions: Sequence[Decision]) -> str:
    """Formats the decisions as a table. Nodes with the same decision share a row."""
    alike = collections.defaultdict(list)
    for each in sorted(decisions, key=lambda each: not each.grafted):
        alike[dataclasses.replace(each, where="")].append(each.where)
    return table(
        (
            "grafted" if each.grafted else "left",
            f"{each.source} -> {each.op}" if each.grafted else each.source,
            _first_of(names),
            each.why,
        )
        for each, names in alike.items()
    )
