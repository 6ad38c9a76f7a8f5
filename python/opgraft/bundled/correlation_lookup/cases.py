"""The workloads on which `opgraft bench` times correlation_lookup."""

import torch
from torch import Tensor

from opgraft.bundled.common.case import Case
from opgraft.bundled.correlation_lookup import correlation_lookup, reference

_LEVELS = 4
_FLOW_PIXELS = 3


def _ours(positions: Tensor, *volumes: Tensor, radius: int) -> Tensor:
    return correlation_lookup(positions, volumes, radius)  # type: ignore[no-any-return]


def _in_pytorch(positions: Tensor, *volumes: Tensor, radius: int) -> Tensor:
    return reference.correlation_lookup(positions, volumes, radius=radius)


def _case(height: int, width: int, radius: int) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        rows, columns = height + extra, width + extra
        steps = (torch.arange(n, device=device) for n in (columns, rows))
        pixels = torch.stack(torch.meshgrid(*steps, indexing="xy"), -1)[None]
        volumes = (
            torch.randn(rows * columns, 1, rows >> i, columns >> i, dtype=dtype, device=device)
            for i in range(_LEVELS)
        )
        return pixels + _FLOW_PIXELS * torch.randn(pixels.shape, device=device), *volumes

    name = f"1x{height}x{width}, radius {radius} (RAFT)"
    return Case(name, correlation_lookup, make_inputs, _in_pytorch, {"radius": radius}, ours=_ours)


CASES = [_case(55, 128, 4)]
