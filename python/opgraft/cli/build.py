"""`opgraft build`: compiles sources and bundled ops into an op library."""

import argparse
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from opgraft._core import Error
from opgraft.base.input_guard import check_input
from opgraft.base.jit.cache import build
from opgraft.base.jit.recipe import is_source, resolve_architectures
from opgraft.base.library import Library
from opgraft.base.paths import OPS_DIR, atomic_write, existing_file
from opgraft.bundled import bundled_ops
from opgraft.cli.common import Result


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
        help="such as 90, or 80,90; by default this machine's GPUs",
    )
    parser.add_argument("--cpu-only", action="store_true", help="leave the CUDA kernels out")
    parser.add_argument("-I", dest="include_dirs", action="append", default=[], metavar="DIR")
    parser.add_argument("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]")


def _folder_of(name: str) -> Path:
    """Returns an op's source folder. Ops that share kernels share one, and are built together."""
    folders = {op.name.name: OPS_DIR / op.folder for op in bundled_ops()}
    if name not in folders:
        raise Error(f"the bundled ops are {', '.join(folders)}, got {name!r}")
    return folders[name]


def _architecture_variants(folders: Iterable[Path]) -> dict[str, str]:
    """An op's build.json may ask for a variant, such as 90a with Hopper's own instructions."""
    settings = [json.loads(file.read_text()) for x in folders for file in x.glob("build.json")]
    return {k: x for each in settings for k, x in each.get("architecture_variants", {}).items()}


def run(args: argparse.Namespace) -> Result:
    sources = [existing_file(path).resolve() for path in args.sources]
    folders = set(map(_folder_of, args.ops))
    sources += sorted(file for x in folders for file in (*x.glob("*.cpp"), *x.glob("*.cu")))
    if not sources:
        raise Error("give source files, or --ops")
    if wrong := [path for path in sources if not is_source(path)]:
        raise Error(f"a source must be a .cu or .cpp file, got {wrong[0]}")
    if is_source(args.output):
        raise Error(f"the output must be a library, got the source name {args.output}")
    architectures = [each for group in args.arch for each in group.split(",")]
    if variants := _architecture_variants(folders):
        architectures = [variants.get(x, x) for x in resolve_architectures(architectures)]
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
    # The cache's manifest lists the headers that the sources have included.
    for manifest in library.path.parent.glob("manifest.json"):
        for header in json.loads(manifest.read_bytes())["headers"]:
            check_input(Path(header), "an included file")
    with atomic_write(args.output) as draft:
        shutil.copy(library.path, draft)
    ops = [str(op.name) for op in library]
    targets = ["cpu", *(f"sm_{each}" for each in library.table.cuda_architectures)]
    data = {"library": str(args.output), "ops": ops, "targets": targets}
    return Result(data, f"{args.output}: {', '.join(ops)}, for {', '.join(targets)}")
