"""Prints a command's result or its error, as text or as JSON."""

import contextlib
import json
import os
import sys
import traceback
from typing import TextIO

from opgraft._core import Error
from opgraft.base.jit.compiler import BuildError
from opgraft.base.text import error_summary, printable
from opgraft.cli.common import Result


def print_result(result: Result, as_json: bool, stream: TextIO) -> None:
    if not as_json:
        _print(result.text, stream)
        return
    # JSON has no infinity and no NaN, so those become the strings "inf", "-inf" and "nan".
    data = json.loads(json.dumps(result.data), parse_constant=lambda word: str(float(word)))
    _print(json.dumps(data, indent=2), stream)


def print_error(program: str, message: str, as_json: bool) -> None:
    with contextlib.suppress(OSError):
        _print("\n".join(map(printable, f"{program}: {message}".split("\n"))), sys.stderr)
    if as_json:
        with contextlib.suppress(OSError):
            _print(json.dumps({"error": message}), sys.stdout)


def error_message(error: BaseException) -> str:
    """Describes any exception in one line. Only a compiler's diagnostics keep their lines."""
    if isinstance(error, BuildError):
        return str(error)
    summary = f"{type(error).__name__}: {error_summary(error)}"
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    elif isinstance(error, Error | OSError | ModuleNotFoundError):
        message = str(error)
    elif isinstance(error, MemoryError):
        message = f"out of memory: {error_summary(error)}"
    elif place := _place_in_script(error):
        message = f"{place}: {summary}"
    else:
        message = f"unexpected {summary} (OPGRAFT_TRACEBACK=1 shows where)"
    return "; ".join(filter(None, map(str.strip, message.split("\n"))))


def _place_in_script(error: BaseException) -> str | None:
    """Returns the line of a user's script that the exception came through, if there is one."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}"
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "<run_path>"  # The name that runpy gives a script.
    ]
    return places[-1] if places else None


def _print(text: str, stream: TextIO | None) -> None:
    if stream is None:  # The command was started with this stream closed.
        return
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        # Python flushes the stream again at exit. This keeps that from failing too.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` may stop early.
            raise
