"""Finds the compilers."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from opgraft._core import Error


def find_cxx() -> Path | None:
    chosen = os.environ.get("CXX")
    found = shutil.which(chosen) if chosen else shutil.which("g++") or shutil.which("c++")
    return Path(found).absolute() if found else None


def find_nvcc() -> Path | None:
    chosen = os.environ.get("OPGRAFT_NVCC")
    if chosen == "none":
        return None
    if chosen:
        if found := shutil.which(chosen):
            return Path(found).resolve()
        raise Error(f"OPGRAFT_NVCC must name nvcc or be 'none', got {chosen!r}")
    return next((path.resolve() for path in _nvcc_candidates() if path.is_file()), None)


def _nvcc_candidates() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin/nvcc")
    if found := shutil.which("nvcc"):
        yield Path(found)
    for folder in filter(os.path.isdir, sys.path):
        yield from sorted(Path(folder).glob("nvidia/cu[0-9]*/bin/nvcc"), reverse=True)
    yield Path("/usr/local/cuda/bin/nvcc")


def cuda_library_dirs(nvcc: Path) -> list[Path]:
    """Returns lib64 for a toolkit or lib for a wheel. The linker finds a distribution's itself."""
    return [path for name in ("lib64", "lib") if (path := nvcc.parent.parent / name).is_dir()]


def fingerprint(compiler: Path | None) -> str | None:
    """Returns a string that changes with the compiler's version, without running the compiler."""
    if compiler is None:
        return None
    status = compiler.stat()
    return f"{compiler.resolve()} {status.st_size} {int(status.st_mtime)}"
