"""`opgraft check`: tests the plugins of a TensorRT plugin library."""

import argparse
from pathlib import Path

from opgraft.base.jit.cache import build
from opgraft.base.jit.recipe import is_source
from opgraft.base.paths import existing_file
from opgraft.cli.common import Result, name_and_value, report
from opgraft.tools.check import check_library


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("library", type=Path, metavar="LIB")
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="NAME", help="check only this one"
    )
    parser.add_argument(
        "--input", action="append", default=[], metavar="SPEC",
        help="the next input: float32:2x8, a range float32:2x8..4x8, or a .npy file",
    )  # fmt: skip
    parser.add_argument(
        "--field", action="append", default=[], metavar="NAME=VALUE", help="such as size=[2,3]"
    )
    parser.add_argument(
        "--interface", choices=("v3", "v2"),
        help="v2 is TensorRT 8's interface; by default v3, unless the library has only v2",
    )  # fmt: skip
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="the limit for each plugin"
    )


def run(args: argparse.Namespace) -> Result:
    path = existing_file(args.library).resolve()
    library = build([path]) if is_source(path) else path
    return report(
        check_library(
            library,
            args.plugin,
            args.input,
            dict(map(name_and_value, args.field)),
            args.timeout,
            args.interface,
        )
    )
