"""The workloads on which `opgraft bench` times silu."""

import torch
from torch.nn import functional

from opgraft.bundled.common.case import Case
from opgraft.bundled.silu import silu


def _case(n: int, c: int, size: int, device: str) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[torch.Tensor]:
        return (torch.randn(n, c, size + extra, size + extra, dtype=dtype, device=device),)

    return Case(f"{n}x{c}x{size}x{size}", silu, make_inputs, functional.silu, devices=(device,))


CASES = [_case(8, 64, 320, "cuda"), _case(1, 64, 160, "cpu")]
