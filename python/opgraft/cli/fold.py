"""`opgraft fold`: infers shapes and folds constants, also through custom nodes."""

import argparse

from opgraft.cli.common import Result, add_model_arguments, counted, load_libraries
from opgraft.graph.files import load_model, save_model
from opgraft.runtimes.fold import fold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> Result:
    model = load_model(args.model)
    load_libraries(args)
    folded = fold(model)
    save_model(model, args.output)
    data = {"output": str(args.output), "folded": folded}
    return Result(data, f"{args.output}: folded {counted(folded)}")
