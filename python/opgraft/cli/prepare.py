"""`opgraft prepare`: rewrites a model for one version of TensorRT, for use with trtexec."""

import argparse

from opgraft.base.text import printable
from opgraft.cli.common import (
    Result,
    add_model_arguments,
    add_precision_options,
    load_libraries,
)
from opgraft.graph.files import load_model, save_model
from opgraft.graph.tensorrt import prepare
from opgraft.graph.tensorrt.trtexec import trtexec_command
from opgraft.graph.tensorrt.version import SUPPORTED, parse_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--target", required=True, metavar="tensorrt:VERSION", help=f"with {SUPPORTED}"
    )
    add_precision_options(parser)


def run(args: argparse.Namespace) -> Result:
    version = parse_target(args.target)
    model = load_model(args.model)
    load_libraries(args)
    prepared = prepare(model, version, args.precision)
    command = trtexec_command(model, args.output, version, prepared.ops)
    save_model(model, args.output)
    libraries = sorted({str(op.library_path) for op in prepared.ops})
    lines = [f"{args.output}: for {version}", *prepared.notes]
    lines += [f"It needs {library}, built for the machine that runs it" for library in libraries]
    data = {
        "output": str(args.output),
        "libraries": libraries,
        "notes": prepared.notes,
        "command": command,
    }
    return Result(data, "\n".join(map(printable, [*lines, command])))
