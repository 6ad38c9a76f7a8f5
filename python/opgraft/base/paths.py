"""Paths of the package's built files and of the cache, and atomic file writes."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opgraft import _core
from opgraft._core import Error

StrPath = str | os.PathLike[str]

# An editable install keeps these apart from the Python sources.
_BUILT = Path(_core.__file__).parent
INCLUDE_DIR = _BUILT / "include"
LIB_DIR = _BUILT / "lib"
OPS_DIR = _BUILT / "share" / "ops"


def library_path() -> Path:
    """The shared library of the bundled ops."""
    return LIB_DIR / "libopgraft_ops.so"


def cmake_dir() -> Path:
    """The `opgraft_DIR` for `find_package(opgraft)`."""
    return LIB_DIR / "cmake" / "opgraft"


def cache_dir() -> Path:
    if chosen := os.environ.get("OPGRAFT_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opgraft"


def existing_file(path: StrPath) -> Path:
    path = Path(path)
    if not path.is_file():
        raise Error(
            f"{path} is a folder, not a file" if path.is_dir() else f"{path} does not exist"
        )
    return path


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path. On success it is renamed to `path`, with any files beside it."""
    path = Path(path)
    if path.is_dir():
        raise Error(f"{path} is a folder, not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".opgraft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        for file in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            file.replace(path.with_name(file.name))
