"""Stops a command at each of its file operations, and keeps the folder that each stop leaves.

    python interrupter.py  <  one JSON request on each line: [folder, how, words]

The command runs in copies of the folder, named <folder>.0, <folder>.1 and so on. The answer lists
the exit status in each, and the last run was not stopped. Every run is a fork of this process,
which has paid for the imports once.
"""

import errno
import importlib
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from opgraft.cli import main

CHANGES = {"chmod", "chown", "link", "mkdir", "remove", "rename", "rmdir", "symlink", "truncate"}
FINISHED = 100  # Added to the status of a run that had no operation left to stop at.


def is_change(event, args):
    """Whether an audit event changes something in the current folder."""
    is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if not is_write and event.removeprefix("os.") not in CHANGES:
        return False
    return isinstance(args[0], int) or os.path.abspath(args[0]).startswith(os.getcwd())


def run_until(stop, how, words):
    count = itertools.count()

    def send_signal(*_):
        sys.setprofile(None)
        signal.raise_signal(signal.Signals[how])

    def hook(event, args):
        if is_change(event, args) and next(count) == stop:
            if how == "ENOSPC":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # The hook runs before the operation, and a profiler's next event comes just after it.
            sys.setprofile(send_signal)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    if words[0] == "overwrite":  # A careless writer, which the tests must catch.
        Path(words[1]).write_text("new")
        status = 0
    else:
        status = main(words)
    return status + FINISHED * (next(count) <= stop)


def statuses(folder, how, words):
    if words[0] != "overwrite":
        importlib.import_module(f"opgraft.cli.{words[0]}")
    for stop in itertools.count():
        os.chdir(shutil.copytree(folder, f"{folder}.{stop}", symlinks=True))
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)
                os._exit(run_until(stop, how, words))
            finally:
                os._exit(99)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if FINISHED <= status <= FINISHED + 2:
            yield status - FINISHED
            return
        assert status != 99, "an exception has left main"
        yield status


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps([*statuses(*json.loads(line))]), flush=True)
