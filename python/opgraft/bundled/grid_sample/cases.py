"""The workloads on which `opgraft bench` times grid_sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opgraft.bundled.common.case import Case
from opgraft.bundled.grid_sample import grid_sample

# Makes a grid from the batch size, the input's spatial extents and the device.
MakeGrid = Callable[[int, Sequence[int], str], Tensor]


def _affine(n: int, extents: Sequence[int], device: str) -> Tensor:
    dims = len(extents)
    theta = torch.eye(dims, dims + 1) + 0.05 * torch.randn(n, dims, dims + 1)
    return functional.affine_grid(theta.to(device), [n, 1, *extents], align_corners=False)


def _identity(height: int, width: int, device: str) -> Tensor:
    theta = torch.eye(2, 3, device=device)[None]
    return functional.affine_grid(theta, [1, 1, height, width], align_corners=True)


def _flow(pixels: float) -> MakeGrid:
    """Makes an optical flow of about that many pixels, which changes direction every 32 pixels."""

    def make_grid(n: int, extents: Sequence[int], device: str) -> Tensor:
        height, width = extents
        knots = torch.randn(n, 2, max(height // 32, 2), max(width // 32, 2), device=device)
        flow = functional.interpolate(knots, (height, width), mode="bilinear").permute(0, 2, 3, 1)
        pixel = 2 / torch.tensor([width, height], device=device)
        return _identity(height, width, device) + pixels * pixel * flow

    return make_grid


def _lookup(n: int, extents: Sequence[int], device: str) -> Tensor:
    """Makes RAFT's correlation lookup: the 9x9 pixels around one point of each image."""
    radius = 8 / (torch.tensor(extents[::-1], device=device) - 1)
    return _identity(9, 9, device) * radius + 2 * torch.rand(n, 1, 1, 2, device=device) - 1


def _random(n: int, extents: Sequence[int], device: str) -> Tensor:
    return 2 * torch.rand(n, *extents, len(extents), device=device) - 1


def _random_lookup(n: int, extents: Sequence[int], device: str) -> Tensor:
    return _random(n, (9, 9), device)


def _case(label: str, shape: Sequence[int], make_grid: MakeGrid, **arguments: Any) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, Tensor]:
        n, channels = shape[:2]
        extents = [extent + extra for extent in shape[2:]]
        x = torch.randn(n, channels, *extents, dtype=dtype, device=device)
        return x, make_grid(n, extents, device).to(dtype).contiguous()

    name = f"{'x'.join(map(str, shape))} {label}".strip()
    arguments = {"align_corners": False, **arguments}
    return Case(name, grid_sample, make_inputs, functional.grid_sample, arguments)


CASES = [
    _case("(RIFE)", (1, 3, 1088, 1920), _flow(8), padding_mode="border", align_corners=True),
    _case("", (1, 64, 544, 960), _flow(8)),
    _case("", (4, 256, 64, 64), _flow(3)),
    _case("(RAFT)", (7040, 1, 55, 128), _lookup, align_corners=True),
    _case("bicubic", (1, 32, 512, 512), _flow(8), mode="bicubic"),
    _case("(LivePortrait)", (1, 32, 16, 64, 64), _affine),
    _case("", (22, 4, 16, 64, 64), _affine),
    _case("random grid", (1, 3, 1088, 1920), _random),
    _case("random grid", (1, 64, 544, 960), _random),
    _case("random grid", (4, 256, 64, 64), _random),
    _case("random grid", (7040, 1, 55, 128), _random_lookup, align_corners=True),
    _case("bicubic, random grid", (1, 32, 512, 512), _random, mode="bicubic"),
    _case("random grid", (1, 32, 16, 64, 64), _random),
    _case("random grid", (22, 4, 16, 64, 64), _random),
]
