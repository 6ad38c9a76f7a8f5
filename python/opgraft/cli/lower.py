"""`opgraft lower`: rewrites a model's custom nodes in standard ONNX."""

import argparse

from opgraft.cli.common import Result, add_model_arguments, counted, load_libraries
from opgraft.graph.files import load_model, save_model
from opgraft.graph.lower import lower


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    model = load_model(args.model)
    load_libraries(args)
    lowered = lower(model)
    save_model(model, args.output)
    data = {"output": str(args.output), "lowered": lowered}
    return Result(data, f"{args.output}: lowered {counted(lowered)}")
