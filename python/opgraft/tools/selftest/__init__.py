"""Runs each op in each runtime that this machine has, and reports what could not be run."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from opgraft._core import Error
from opgraft.base.findings import Finding
from opgraft.base.op import Op
from opgraft.base.text import error_summary
from opgraft.tools.doctor.machine import ask_registry, tensorrt_libraries
from opgraft.tools.input_generation import find_example
from opgraft.tools.selftest import engines, frameworks
from opgraft.tools.selftest.fixture import NotRun, OpFixture

_CHECKS: dict[str, Callable[[OpFixture], None]] = {
    "PyTorch CPU": frameworks.pytorch_cpu,
    "PyTorch CUDA": frameworks.pytorch_cuda,
    "ONNX Runtime CPU": frameworks.onnx_runtime_cpu,
    "ONNX Runtime CUDA": frameworks.onnx_runtime_cuda,
    "ONNX Runtime TensorRT": frameworks.onnx_runtime_tensorrt,
    "plugin host": frameworks.plugin_host,
    "TensorRT engine": engines.with_library,
    "embedded library": engines.embedded,
    "reload without PyTorch": engines.in_new_process,
    "CUDA graph of an engine": engines.in_cuda_graph,
    "TensorRT-RTX build of the lowered op": engines.lowered_in_rtx,
}


def selftest(ops: Sequence[Op]) -> list[Finding]:
    libraries = list(dict.fromkeys(op.library_path for op in ops))
    registries = [ask_registry(runtime, libraries) for runtime in tensorrt_libraries()]
    findings = []
    for op in ops:
        subject = str(op.name)
        for registry in registries:
            check, problems = f"{registry.runtime} registry", "; ".join(registry.problems)
            is_listed = registry.has(op.name)
            findings.append(
                Finding(
                    subject,
                    check,
                    "passed" if is_listed else "failed",
                    "" if is_listed else problems,
                )
            )
        with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
            try:
                trial = OpFixture(op, find_example(op, {}), Path(folder))
            except Error as error:
                findings += [Finding(subject, name, "not run", str(error)) for name in _CHECKS]
                continue
            findings += [_attempt(name, check, trial) for name, check in _CHECKS.items()]
    return findings


def _attempt(name: str, check: Callable[[OpFixture], None], trial: OpFixture) -> Finding:
    subject = str(trial.op.name)
    try:
        check(trial)
    except NotRun as reason:
        return Finding(subject, name, "not run", str(reason))
    except Exception as error:  # Whatever a runtime raises belongs in the report.
        return Finding(subject, name, "failed", error_summary(error))
    is_build_only = check is engines.lowered_in_rtx
    return Finding(subject, name, "passed", "" if is_build_only else f"against {trial.yardstick}")
