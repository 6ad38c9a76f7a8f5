"""`affine_grid` with an axis of one pixel, which PyTorch decomposes into a call that fails."""

from collections.abc import Sequence
from typing import Any

import torch

from opgraft.pytorch.rewrites.rule import Rewrite, Size, positions, widened

aten = torch.ops.aten


def _is_one(extent: Any) -> bool:
    return isinstance(extent, int) and extent == 1


def _centres(extent: Size, align_corners: bool, like: torch.Tensor) -> torch.Tensor:
    if _is_one(extent):
        return like.new_zeros(1)
    doubled: torch.Tensor = (2 * positions(extent, like) + 1 - extent).to(like.dtype)
    return doubled.div(extent - 1 if align_corners else extent)


def _affine_grid(theta: torch.Tensor, size: Sequence[Size], align_corners: bool) -> torch.Tensor:
    wide, extents = widened(theta), size[2:]
    # Each column of theta, as [N, 1, ..., coordinates]. The first is for the last axis.
    *factors, grid = wide[(slice(None), *[None] * len(extents))].unbind(-1)
    for inner, (factor, extent) in enumerate(zip(factors, reversed(extents), strict=True)):
        grid = grid + factor * _centres(extent, align_corners, wide).view(-1, *[1] * (inner + 1))
    return grid.to(theta.dtype)


def _has_an_axis_of_one(call: torch.fx.Node) -> bool:
    size: Any = call.args[1]
    return any(map(_is_one, size[2:]))


REWRITES = [
    Rewrite(
        [aten.affine_grid_generator.default],
        _affine_grid,
        "sums of coordinates",
        matches=_has_an_axis_of_one,
        stages=("captured",),
    )
]
