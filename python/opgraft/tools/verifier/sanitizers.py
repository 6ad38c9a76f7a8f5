"""Runs an op's cases under AddressSanitizer and compute-sanitizer, each in a process of its own."""

import dataclasses
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opgraft._core import Error
from opgraft.base.jit.cache import build
from opgraft.base.jit.toolchain import find_cxx, find_nvcc
from opgraft.base.library import built_from
from opgraft.base.op import Op
from opgraft.base.text import error_summary
from opgraft.tools.verifier import sanitizer_worker
from opgraft.tools.verifier.case import CHANNELS_LAST, UNALIGNED, Case
from opgraft.tools.verifier.row import Row
from opgraft.tools.verifier.runtimes import device_obstacle

Finding = tuple[Row, Case | None]  # With the case that failed, if one did.

_ADDRESS_SANITIZER = "AddressSanitizer"
_TIMEOUT = 1200
_FAULT = re.compile(
    r"^(?:SUMMARY: AddressSanitizer: |=+ (?:Error: )?(?=Invalid |Race |Out-of-range |Misaligned ))"
    r"(.*)",
    re.MULTILINE,
)


def run_sanitizers(op: Op, cases: Sequence[Case]) -> Iterator[Finding]:
    """Yields a row for each tool. One that cannot run here is "not run", with the reason."""
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        calls = Path(folder, "calls")
        with calls.open("wb") as file:
            for case in cases:
                layout = (case.layout == CHANNELS_LAST, case.layout == UNALIGNED)
                pickle.dump(sanitizer_worker.Call(case.arrays(op), case.attributes, *layout), file)
        for tool in (_ADDRESS_SANITIZER, "memcheck", "racecheck"):
            is_cpu = tool == _ADDRESS_SANITIZER
            kind = tool if is_cpu else f"compute-sanitizer {tool}"
            device = "cpu" if is_cpu else "cuda"
            try:
                if reason := device_obstacle(op, device) or (not cases and "no case could be run"):
                    raise Error(reason)
                prefix, library, variables = _for_cpu(op) if is_cpu else _for_cuda(op, tool)
                words = [str(library), op.name.spelled, device, str(calls)]
                index, fault = _run(prefix, words, variables)
            except Error as error:
                yield Row("all types", kind, "not run", detail=error_summary(error)), None
                continue
            if fault:
                culprit = dataclasses.replace(cases[index], runtime=f"pytorch-{device}")
                yield Row(str(culprit), kind, "failed", detail=fault), culprit
            else:
                yield Row("all types", kind, "passed", detail=f"{len(cases)} passed"), None


def _for_cpu(op: Op) -> tuple[list[str], Path, dict[str, str]]:
    """Builds the op's source again, instrumented."""
    if op.library_path not in built_from:
        raise Error("needs the op's source, and this library was loaded already built")
    # Python itself is not instrumented, so the runtime must be preloaded. It looks for the C++
    # library as it starts, in order to intercept exceptions.
    runtimes = [_compiler_file(name) for name in ("libasan.so", "libstdc++.so")]
    sources, options = built_from[op.library_path]
    flags = [*options.get("flags", ()), "-fsanitize=address", "-fno-omit-frame-pointer", "-g1"]
    library = build(sources, **{**options, "cuda": False, "flags": [*flags, "-O1"]})
    return [], library, {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}


def _compiler_file(name: str) -> str:
    if compiler := find_cxx():
        command = [str(compiler), f"-print-file-name={name}"]
        path = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if os.path.isabs(path):
            return path
    raise Error(f"needs g++ and its {name}")


def _for_cuda(op: Op, tool: str) -> tuple[list[str], Path, dict[str, str]]:
    nvcc = find_nvcc()
    beside_nvcc = nvcc and shutil.which("compute-sanitizer", path=nvcc.parent)
    if not (program := shutil.which("compute-sanitizer") or beside_nvcc):
        raise Error("needs compute-sanitizer, which comes with the CUDA toolkit")
    # By default the tool waits a minute at most for the first CUDA call. A slower start then hangs.
    options = ["--tool", tool, "--report-api-errors", "no", "--launch-timeout", str(_TIMEOUT)]
    return [program, *options], op.library_path, {}


def _run(prefix: list[str], words: list[str], variables: Mapping[str, str]) -> tuple[int, str]:
    """Returns the index of the first call with a fault, and the fault, which is "" if none."""
    worker = sanitizer_worker.__name__
    start = f"import sys; sys.path[:] = {sys.path!r}; import {worker} as worker; worker.main()"
    try:
        process = subprocess.run(
            [*prefix, sys.executable, "-c", start, *words],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Error(f"did not finish within {_TIMEOUT} s") from None
    return read_log(process.stdout)


def read_log(log: str) -> tuple[int, str]:
    """Finds the first fault in the worker's output. Raises if the tool did not do its work."""
    fault = _FAULT.search(log)
    started = log.count(sanitizer_worker.STARTING, 0, fault.start() if fault else None)
    if fault and started:
        return started - 1, re.sub(r"opgraft_dir\d+/|\S*/draft-\w+/", "", fault[1])[:300]
    # compute-sanitizer reports a GPU that it does not support, and lets the program go on.
    if complaint := re.search(r"^=+ Error: (.*)", log, re.MULTILINE):
        raise Error(complaint[1])
    if sanitizer_worker.FINISHED not in log:
        raise Error(f"the process stopped: {log.strip().rpartition(chr(10))[2]}")
    return 0, ""
