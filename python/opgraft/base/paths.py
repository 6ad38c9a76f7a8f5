"""Paths of the package's built files and of the cache, and atomic file writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from opgraft import _core
from opgraft._core import Error
from opgraft.base.input_guard import check_input
from opgraft.base.outputs import draft_folder, output_file, publish, streamed_write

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
    """Returns the path of an input, and raises unless it is a regular file."""
    path = Path(path)
    if path.is_dir():
        raise Error(f"{path} is a folder, not a file")
    if not path.exists():
        raise Error(f"{path} {'is a broken link' if path.is_symlink() else 'does not exist'}")
    if not path.is_file():
        raise Error(f"{path} is a pipe or a device: save its contents to a file first")
    check_input(path)
    return path


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path. On success it is renamed to `path`, with any files beside it.

    A symbolic link is followed, a pipe or a device is written to, and permissions are kept.
    """
    path = Path(path)
    if (target := output_file(path)) is None:
        with streamed_write(path) as draft:
            yield draft
        return
    with draft_folder(target) as folder:
        yield (draft := folder / path.name)
        for file in set(folder.iterdir()) - {draft}:
            publish(file, target.with_name(file.name))
        if draft.exists():
            publish(draft, target)
