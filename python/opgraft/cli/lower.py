"""`opgraft lower`: rewrites a model's custom nodes in standard ONNX."""

import argparse

from opgraft.cli.common import Result, add_model_arguments, counted, load_libraries
from opgraft.cli.passes import save_result
from opgraft.graph.files import load_model
from opgraft.graph.lower import lower


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, in_place=True)


def run(args: argparse.Namespace) -> Result:
    model = load_model(args.model)
    load_libraries(args)
    lowered = lower(model)
    save_result(model, args)
    data = {"output": str(args.output), "lowered": lowered}
    return Result(data, f"{args.output}: lowered {counted(lowered)}")
