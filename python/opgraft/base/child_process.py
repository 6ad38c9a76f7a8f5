"""Runs a function in a child process, where foreign code may crash, exit or hang."""

import dataclasses
import importlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opgraft._core import Error


@dataclasses.dataclass
class ChildRun:
    items: list[Any]
    """What the function yielded."""
    death: str | None
    """How the process ended, or None if the function ran to completion."""


def run_in_child(
    function: Callable[..., Iterator[Any]], *args: Any, timeout: float = 120
) -> ChildRun:
    """Runs a generator function in a child process, and collects what it yields.

    The arguments and the items are passed as JSON. An opgraft.Error is raised again here.
    """
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        # Results go through a file, since plugins may write anything to stdout and stderr.
        journal = Path(folder, "journal")
        journal.touch()
        request = json.dumps([function.__module__, function.__name__, args, str(journal)])
        start = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as child; child.serve()"
        try:
            process = subprocess.run(
                [sys.executable, "-c", start],
                input=request.encode(),
                capture_output=True,
                timeout=timeout,
            )
            death = _describe_exit(process)
        except subprocess.TimeoutExpired:
            death = f"did not finish within {timeout:g} s"
        entries = [json.loads(line) for line in journal.read_text().splitlines()]
    if entries and "error" in entries[-1]:
        raise Error(entries[-1]["error"])
    finished = bool(entries) and "finished" in entries[-1]
    return ChildRun(
        [entry["item"] for entry in entries if "item" in entry], None if finished else death
    )


def _describe_exit(process: subprocess.CompletedProcess[bytes]) -> str:
    status = process.returncode
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    lines = process.stderr.decode(errors="replace").strip().splitlines()
    return f"{how}: {lines[-1][:200]}" if lines else how


def serve() -> None:
    """The child's entry point: runs the request on stdin and writes each result to a file."""
    module, name, args, journal = json.load(sys.stdin)
    with open(journal, "w", buffering=1) as file:
        try:
            for item in getattr(importlib.import_module(module), name)(*args):
                print(json.dumps({"item": item}), file=file)
            print(json.dumps({"finished": True}), file=file)
        except Error as error:
            print(json.dumps({"error": str(error)}), file=file)
