"""The part of the checker that runs in the child process."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft import _core
from opgraft._core import Error

if TYPE_CHECKING:
    from opgraft.tools.check import subjects
else:
    subjects = wrapt.lazy_import("opgraft.tools.check.subjects")


# For each check: its method of _core.Subject, and whether it needs a GPU.
CHECKS = {
    "build": ("check_build", False),
    "fields copied": ("check_fields_copied", False),
    "clone": ("check_clone", False),
    "serialization": ("check_serialization", False),
    "leaks": ("check_leaks", False),
    "shape rule": ("check_shape_rule", True),
    "output bounds": ("check_output_bounds", True),
    "workspace bounds": ("check_workspace_bounds", True),
    "outputs written": ("check_outputs_written", True),
    "stream": ("check_stream", True),
    "graph capture": ("check_capture", True),
}


def list_plugins(library: str, interface: str) -> Iterator[tuple[str, str, str]]:
    yield from (each.identity for each in _core.load_creators(library, _core.Interface[interface]))


def run_checks(
    library: str,
    interface: str,
    name: str,
    version: str,
    inputs: Sequence[str],
    fields: Mapping[str, Any],
    checks: Sequence[str],
) -> Iterator[tuple[str, str, str]]:
    """Yields (check, status, detail). Stops after a failure that invalidates the later checks."""
    try:
        subject = subjects.make_subject(
            library, _core.Interface[interface], name, version, inputs, fields
        )
    except subjects.NotCheckable as reason:
        yield checks[0], "not run", str(reason)
        return
    has_gpu = _core.cuda_available()
    for check in checks:
        method, needs_gpu = CHECKS[check]
        if needs_gpu and not has_gpu:
            yield check, "not run", "needs a GPU"
            continue
        try:
            getattr(subject, method)()
        except Error as defect:
            yield check, "failed", str(defect)
            if check == "build" or (has_gpu and not _core.gpu_is_sound()):
                return
        else:
            yield check, "passed", "" if has_gpu or check == "build" else "all but what needs a GPU"
