"""The steps of an atomic write: find the real file, write a draft beside it, rename the draft."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from opgraft._core import Error


def output_file(path: Path) -> Path | None:
    """Returns the file to replace, behind any symbolic links, or None for a pipe or a terminal.

    Raises if `path` cannot be written.
    """
    real = Path(os.path.realpath(path))
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return real
    if stat.S_ISDIR(mode):
        raise Error(f"{path} is a folder, not a file")
    if stat.S_ISBLK(mode) or stat.S_ISSOCK(mode):
        raise Error(f"{path} is a disk or a socket, not a file")
    # A rename needs only the folder's permission, so the file's own is checked here.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    # /dev/fd/N may lead to an open file that has no name.
    return real if stat.S_ISREG(mode) and real.exists() else None


@contextlib.contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """Yields a private folder beside `target`. A failure to write there is reported as target's."""
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = ".opgraft-"
    try:
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno and (error.filename is None or prefix in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


def publish(draft: Path, target: Path, like: Path | None = None) -> None:
    """Renames a draft to `target`, with the owner and permissions of `like` if that exists.

    By default `like` is the file that is replaced.
    """
    if (like := like or target).exists():
        # Otherwise a power cut could leave an empty file in place of the old one.
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        _copy_permissions(like, draft)
    draft.replace(target)


def _copy_permissions(source: Path, draft: Path) -> None:
    status = source.stat()
    # Only root can give a file away, and some file systems have no owners or modes.
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(draft, *owner)
    with contextlib.suppress(PermissionError):
        shutil.copystat(source, draft)  # The mode and any access control list, but also the times.
        os.utime(draft)


@contextlib.contextmanager
def streamed_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose contents are sent to a pipe or a device on success."""
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        yield (draft := Path(folder, path.name))
        with draft.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)
