import argparse
import re
import shutil
from pathlib import Path

from opgraft._core import Error
from opgraft.cli.common import Result
from opgraft.jit.cache import build
from opgraft.jit.recipe import is_source, resolve_architectures
from opgraft.library import Library
from opgraft.paths import OPS_DIR, existing_file, written_whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="*", type=Path, metavar="SRC")
    parser.add_argument(
        "--ops", action="extend", default=[], type=lambda text: text.split(","), metavar="OP,...",
        help="bundled ops to put into the library",
    )  # fmt: skip
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="LIB")
    parser.add_argument(
        "--arch",
        action="append",
        default=[],
        help="such as 90, or 80,90; by default the GPUs at hand",
    )
    parser.add_argument("--cpu-only", action="store_true", help="leave the CUDA kernels out")
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="DIR")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]")


def _sources_of(name: str) -> list[Path]:
    """Ops that share their kernels come together."""
    files = [file for pattern in ("*/*.cpp", "*/*.cu") for file in OPS_DIR.glob(pattern)]
    folders = {
        found: file.parent
        for file in (*files, *OPS_DIR.glob("*/*.h"))
        for found in re.findall(r'op\("opgraft::(\w+)"', file.read_text())
    }
    if name not in folders:
        raise Error(f"the bundled ops are {', '.join(sorted(folders))}, got {name!r}")
    return [file for file in files if file.parent == folders[name]]


def run(args: argparse.Namespace) -> Result:
    sources = [existing_file(path).resolve() for path in args.sources]
    sources += sorted({file for name in args.ops for file in _sources_of(name)})
    if not sources:
        raise Error("give source files, or --ops")
    if wrong := [path for path in sources if not is_source(path)]:
        raise Error(f"a source must be a .cu or .cpp file, got {wrong[0]}")
    if is_source(args.output):
        raise Error(f"the output must be a library, got the source name {args.output}")
    architectures = [each for group in args.arch for each in group.split(",")]
    if "deform_conv2d" in args.ops:  # It has a faster tile for Hopper's own instructions.
        architectures = [
            "90a" if each == "90" else each for each in resolve_architectures(architectures)
        ]
    library = Library(
        build(
            sources,
            name=args.output.name.removeprefix("lib").partition(".")[0],
            cuda=False if args.cpu_only else True if args.arch else None,
            architectures=architectures,
            include_dirs=args.include_dirs,
            flags=[f"-D{define}" for define in args.defines],
        )
    )
    with written_whole(args.output) as draft:
        shutil.copy(library.path, draft)
    ops = [str(op.name) for op in library]
    targets = ["cpu", *(f"sm_{each}" for each in library.table.cuda_architectures)]
    data = {"library": str(args.output), "ops": ops, "targets": targets}
    return Result(data, f"{args.output}: {', '.join(ops)}, for {', '.join(targets)}")
