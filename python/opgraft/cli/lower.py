import argparse
from pathlib import Path

from opgraft.cli.common import Result, add_library_option, load_libraries, printable
from opgraft.graph.files import load_model, save_model
from opgraft.graph.lower import lower


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="IN")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT")
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    model = load_model(args.model)
    load_libraries(args)
    lowered = lower(model)
    save_model(model, args.output)
    counts = ", ".join(f"{count} x {printable(name)}" for name, count in lowered.items())
    return Result({"output": str(args.output), "lowered": lowered}, f"{args.output}: lowered {counts or 'nothing'}")
