"""Times opgraft's own overhead: a call, a build and a cache hit."""

import os
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import torch

from opgraft import ops
from opgraft.base.jit.toolchain import find_nvcc
from opgraft.base.library import load

_SOURCE = """
#include <opgraft/opgraft.h>
struct Square {
  static constexpr auto schema = opgraft::op("bench::square").inputs("x").outputs("y");
  OPGRAFT_HD float operator()(float x) const { return x * x; }
};
OPGRAFT_REGISTER(Square);
"""


def measure_toolkit() -> dict[str, float]:
    @torch.library.custom_op("bench::wrapped_silu", mutates_args=())
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.silu(x)

    figures: dict[str, float] = {}
    calls = {
        "F.silu": torch.nn.functional.silu,
        "custom_op around F.silu": wrapped,
        "opgraft.ops.silu": ops.silu,
    }
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        x = torch.randn(1, 8, 16, 16, device=device)
        timers = {
            name: timeit.Timer("call(x)", globals={"call": call, "x": x})
            for name, call in calls.items()
        }
        rounds = [
            {name: timer.timeit(500) / 500 for name, timer in timers.items()} for _ in range(20)
        ]
        figures |= {
            f"call of {name}, {device} (us)": min(each[name] for each in rounds) * 1e6
            for name in calls
        }

    builds = (
        {"CPU only": False, "CPU and one CUDA architecture": True}
        if find_nvcc()
        else {"CPU only": False}
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, OPGRAFT_CACHE_DIR=folder),
    ):
        source = Path(folder, "square.cu")
        source.write_text(_SOURCE)
        for name, cuda in builds.items():
            for figure, unit in (
                (f"build, {name} (s)", 1),
                (f"load from the cache, {name} (ms)", 1e3),
            ):
                start = time.perf_counter()
                load(source, cuda=cuda, architectures=[90])
                figures[figure] = (time.perf_counter() - start) * unit
    return figures
