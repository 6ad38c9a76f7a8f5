"""The `opgraft` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from opgraft._core import VERSION, Error
from opgraft.base.text import printable
from opgraft.cli.common import Result

COMMANDS = {
    "build": "make an op library from source",
    "list": "show a library's ops, attributes, types and devices",
    "run": "run a model or an engine on .npy or .npz inputs",
    "graft": "replace standard and third-party nodes with ops",
    "fold": "infer shapes and fold constants, through custom nodes",
    "lower": "rewrite a model in standard ONNX only",
    "prepare": "write a model as a given version of TensorRT needs it, for trtexec",
    "engine": "build a TensorRT engine",
    "verify": "compare an op with its reference, or a model with its original",
    "check": "test the life cycle of a TensorRT library's plugins and report defects",
    "doctor": "describe this machine, and explain why a model does not load",
    "selftest": "try every op in every runtime on this machine",
    "bench": "time the bundled ops and their peers, or a model before and after grafting",
    "bundle": "write a Triton Inference Server model repository",
}
BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a failed check and 2 for bad input."""
    words = [*(sys.argv[1:] if argv is None else argv)]  # `list` is a submodule here.
    parser = argparse.ArgumentParser(prog="opgraft", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"opgraft {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if words[:1] == [name]:  # Only the chosen subcommand is imported.
            module = importlib.import_module(f"opgraft.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(words)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            result: Result = args.run(args)
    except (Error, OSError, ModuleNotFoundError) as error:
        lines = map(printable, f"opgraft {args.command}: {error}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return BAD_INPUT
    print(json.dumps(result.data, indent=2) if args.json else result.text)
    return int(result.failed)
