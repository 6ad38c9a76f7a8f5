"""Stops a command from overwriting a file that it reads.

The command's outputs are declared before it starts, and every file is checked as it is opened. That
also covers inputs that no argument names: external data, and the sources that a script loads.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from opgraft._core import Error

_outputs: contextvars.ContextVar[tuple[tuple[Path, os.stat_result], ...]] = contextvars.ContextVar(
    "outputs", default=()
)


@contextlib.contextmanager
def guard_inputs(outputs: Iterable[Path]) -> Iterator[None]:
    """Makes `check_input` refuse the files that `outputs` name now, under any of their names."""
    with contextlib.ExitStack() as stack:
        existing = []
        for path in filter(Path.is_file, outputs):
            # While the file is open, its inode number cannot be given to a new file.
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            existing.append((path, os.fstat(descriptor)))
        stack.callback(_outputs.reset, _outputs.set(tuple(existing)))
        yield


def check_input(path: Path, role: str = "an input") -> None:
    for output, status in _outputs.get():
        if path.exists() and os.path.samestat(path.stat(), status):
            raise Error(f"writing {output} would overwrite {role}, {path}")
