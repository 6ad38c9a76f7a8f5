"""`opgraft graft`: replaces standard and third-party ONNX nodes with ops."""

import argparse
import collections
import dataclasses
from collections.abc import Sequence

from opgraft.base.graft_policy import Decision
from opgraft.base.text import table
from opgraft.cli.common import Result, add_model_arguments, add_ops_option, load_libraries
from opgraft.cli.passes import save_result
from opgraft.graph.files import load_model
from opgraft.graph.graft import TARGETS, graft_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, in_place=True)
    parser.add_argument("--target", choices=TARGETS, default=TARGETS[0], help="by default tensorrt")
    add_ops_option(parser)


def run(args: argparse.Namespace) -> Result:
    model = load_model(args.model)
    load_libraries(args)
    grafted, decisions = graft_model(model, args.target, args.ops)
    save_result(grafted, args)
    count = sum(each.grafted for each in decisions)
    summary = f"{args.output}: grafted {count} and left {len(decisions) - count}, for {args.target}"
    data = {"output": str(args.output), "nodes": list(map(dataclasses.asdict, decisions))}
    return Result(data, "\n".join(filter(None, [describe(decisions), summary])))


def describe(decisions: Sequence[Decision]) -> str:
    """Formats the decisions as a table. Nodes with the same decision share a row."""
    alike = collections.defaultdict(list)
    for each in sorted(decisions, key=lambda each: not each.grafted):
        alike[dataclasses.replace(each, where="")].append(each.where)
    return table(
        (
            "grafted" if each.grafted else "left",
            f"{each.source} -> {each.op}" if each.grafted else each.source,
            names[0] + (f" and {len(names) - 1} more" if names[1:] else ""),
            each.why,
        )
        for each, names in alike.items()
    )
