"""Checks a command's output files before it starts, so that it fails early and harms no input."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from opgraft._core import Error
from opgraft.base.input_guard import check_input, guard_inputs
from opgraft.base.outputs import output_file
from opgraft.base.paths import library_path

_OUTPUT_OPTIONS = ("output", "html", "timingCacheFile")


def _output_files(args: argparse.Namespace) -> list[Path]:
    if args.command == "bundle":  # It adds a new folder, and replaces nothing.
        return []
    return [path for name in _OUTPUT_OPTIONS if (path := getattr(args, name, None))]


@contextlib.contextmanager
def checked_outputs(args: argparse.Namespace) -> Iterator[None]:
    """Raises if an output cannot be written, or as soon as one turns out to be an input."""
    outputs = _output_files(args)
    files = [file for file in map(output_file, outputs) if file]
    if len(set(files)) < len(files):
        raise Error(f"two outputs would be written to one file, {files[0]}")
    model = getattr(args, "model", None)
    if model and getattr(args, "in_place", False) and model.exists():
        outputs = [path for path in outputs if not (path.exists() and path.samefile(model))]
    with guard_inputs(outputs):
        if model:
            check_input(model, "the model")
        # These may be opened by a child process, which the guard does not reach.
        if outputs and hasattr(args, "library"):
            for library in (library_path(), *args.library):
                check_input(library, "a library")
        for word in getattr(args, "input", ()) if outputs else ():
            check_input(Path(word if os.path.exists(word) else word.partition("=")[2]))
        yield


def writes_to_stdout(args: argparse.Namespace) -> bool:
    """Whether an output is the standard output, which the report must then stay out of."""
    for path in _output_files(args):
        with contextlib.suppress(OSError, AttributeError):  # Either may be absent or closed.
            is_stdout = os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
            if is_stdout and not path.is_char_device():
                return True
    return False
