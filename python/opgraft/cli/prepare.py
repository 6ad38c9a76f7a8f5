"""`opgraft prepare`: rewrites a model for one version of TensorRT, for use with trtexec."""

import argparse

from opgraft.base.op import find
from opgraft.base.text import printable
from opgraft.cli.common import (
    Result,
    add_model_arguments,
    add_precision_options,
    load_libraries,
)
from opgraft.graph.files import load_model, save_model
from opgraft.graph.needs import foreign_names
from opgraft.graph.nodes import name_of
from opgraft.graph.tensorrt import prepare
from opgraft.graph.tensorrt.blockers import find_blockers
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
    foreign = foreign_names(model)
    prepared = prepare(model, version, args.precision)
    # An op's library may be built anew for the target, so its lack of a CUDA kernel says nothing.
    blockers = [str(x) for x in find_blockers(model, version) if not find(name_of(x.node))]
    command = trtexec_command(model, args.output, version, prepared.ops)
    save_model(model, args.output)
    libraries = sorted({str(op.library_path) for op in prepared.ops})
    lines = [f"{args.output}: for {version}", *prepared.notes]
    lines += [f"It needs {library}, built for the machine that runs it" for library in libraries]
    lines += [
        f"It needs a plugin for {kind}, unless `opgraft graft` replaces it" for kind in foreign
    ]
    lines += [f"Still in the way: {each}" for each in blockers]
    data = {
        "output": str(args.output),
        "libraries": libraries,
        "notes": prepared.notes,
        "foreign": foreign,
        "blockers": blockers,
        "command": command,
    }
    return Result(data, "\n".join(map(printable, [*lines, command])), failed=bool(blockers))
