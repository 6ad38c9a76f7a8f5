"""Chooses among the ops' fixed cases, and measures one beside its peers and a memory copy."""

import dataclasses
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from opgraft._core import Error
from opgraft.bundled import bundled_ops
from opgraft.bundled.common.case import Case
from opgraft.tools.bench.row import ONNX_RUNTIME, Row, Setting
from opgraft.tools.bench.timing import GpuTimer
from opgraft.tools.bench.trial import Trial, title

__all__ = ["ONNX_RUNTIME", "Row", "Setting", "describe_device", "measure", "select_cases", "title"]


def select_cases(words: Sequence[str], device: str) -> list[Case]:
    every = [
        # On the CPU, the peers are those that a model is deployed with.
        case if device == "cuda" else dataclasses.replace(case, peer_is_compilable=False)
        for op in bundled_ops()
        for case in op.part("cases", "CASES", ())
        if case.op is op and device in case.devices
    ]
    for word in words:
        if not any(word in title(case) for case in every):
            names = sorted({case.op.name.name for case in every})
            raise Error(f"no case matches {word!r}; the ops are {', '.join(names)}")
    return [case for case in every if not words or any(word in title(case) for word in words)]


@dataclasses.dataclass(frozen=True)
class Listed:
    """Names one of the fixed cases by its title."""

    title: str

    def case(self, setting: Setting) -> tuple[Case, Setting]:
        cases = select_cases([self.title], setting.device)
        return next(case for case in cases if title(case) == self.title), setting


def describe_device(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def measure(case: Case, setting: Setting) -> Row:
    return Trial(case, setting).measure(GpuTimer())
