"""Takes any TensorRT plugin through its life cycle, in child processes, and reports its defects."""

from collections.abc import Mapping, Sequence
from typing import Any

from opgraft._core import Error
from opgraft.base.child_process import run_in_child
from opgraft.base.findings import Finding
from opgraft.base.paths import StrPath, existing_file
from opgraft.tools.check.worker import CHECKS, list_plugins, run_checks


def check_library(
    path: StrPath,
    plugins: Sequence[str] = (),
    inputs: Sequence[str] = (),
    fields: Mapping[str, Any] | None = None,
    timeout: float = 120,
    interface: str | None = None,
) -> list[Finding]:
    """Checks a library's plugins, or those named in `plugins`, and returns the findings.

    Each of `inputs` is a type and shape such as "float32:2x3x8x8", or a .npy file.

    `interface` is "v3", or "v2" for that of TensorRT 8. By default the library decides.
    """
    library = str(existing_file(path).resolve())
    interfaces = [interface] if interface else ["v3", "v2"]
    for interface in interfaces:
        listing = run_in_child(list_plugins, library, interface, timeout=timeout)
        if listing.death:
            return [Finding(str(path), "load", "failed", f"the process {listing.death}")]
        if listing.items:
            break
    names = {
        (f"{space}::{name}" if space else name, version): name
        for space, name, version in listing.items
    }
    if not names:
        raise Error(f"{path} has no {' or '.join(interfaces).upper()} plugins")
    if unknown := set(plugins) - {full for full, _ in names} - set(names.values()):
        raise Error(
            f"{path} has no plugin {unknown.pop()!r}, but {', '.join(full for full, _ in names)}"
        )

    findings = []
    for (full, version), short in names.items():
        if not plugins or full in plugins or short in plugins:
            request = (library, interface, full, version, list(inputs), dict(fields or {}))
            findings += _check_plugin(
                full if version == "1" else f"{full} version {version}", request, timeout
            )
    return findings


def _check_plugin(subject: str, request: tuple[Any, ...], timeout: float) -> list[Finding]:
    """Runs all checks. After a crash it starts another child, so one defect hides no others."""
    findings: list[Finding] = []
    while remaining := list(CHECKS)[len(findings) :]:
        if findings and findings[0].status != "passed":
            return findings + [
                Finding(subject, check, "not run", "the plugin was not built")
                for check in remaining
            ]
        run = run_in_child(run_checks, *request, remaining, timeout=timeout)
        findings += [Finding(subject, *item) for item in run.items]
        if run.death and len(run.items) < len(remaining):
            findings.append(
                Finding(subject, remaining[len(run.items)], "failed", f"the process {run.death}")
            )
    return findings
