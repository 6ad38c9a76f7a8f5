"""Verifies an op in a child process, so that a kernel that crashes still gives a report."""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft._core import Error
from opgraft.base.child_process import run_in_child
from opgraft.base.library import load_or_run
from opgraft.base.op import loaded_ops
from opgraft.tools.verifier.report import Report
from opgraft.tools.verifier.row import Row

if TYPE_CHECKING:
    from opgraft.tools.verifier import op, own_inputs
else:
    op = wrapt.lazy_import("opgraft.tools.verifier.op")
    own_inputs = wrapt.lazy_import("opgraft.tools.verifier.own_inputs")


_TIMEOUT = 3600


def verify_op_in_child(name: str, libraries: list[str], **options: Any) -> Report:
    """Takes the options of `verify_op`, and `input_files` in place of its inputs."""
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        last = Path(folder, "last case")
        run = run_in_child(_verify, name, libraries, options, str(last), timeout=_TIMEOUT)
        if run.death and not last.exists():
            raise Error(f"the process that loads {name} {run.death}")
        if run.death:
            row = Row("the last case", "", "failed", detail=f"the process {run.death}")
            return Report(f"{name} against its reference", [row], [], [], row, last.read_text())
    [fields] = run.items
    rows = {key: [Row(**each) for each in fields[key]] for key in ("checks", "steps")}
    first = fields["first_divergence"]
    return Report(**{**fields, **rows, "first_divergence": first and Row(**first)})


def _verify(name: str, libraries: list[str], options: dict[str, Any], last: str) -> Iterator[Any]:
    def announce(command: str) -> None:
        Path(last).write_text(command)

    load_or_run(libraries)
    ops = {each.name.spelled: each for each in loaded_ops()}
    found = [each for each in ops.values() if each.name.versioned == name]
    if name not in ops and len(found) != 1:
        raise Error(f"{name} is neither a file nor one of the ops {', '.join(ops)}")
    chosen = ops.get(name) or found[0]
    files = options.pop("input_files", None)
    inputs = own_inputs.read_call(chosen, files) if files else None
    yield dataclasses.asdict(
        op.verify_op(chosen, inputs, libraries=libraries, announce=announce, **options)
    )
