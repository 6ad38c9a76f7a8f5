"""Voxelization: groups a point cloud's points by the cells of a grid."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraft._core import Error
from opgraft.bundled.common.op import BundledOp, loaded_torch
from opgraft.bundled.common.varying_rows import assume_not_empty

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


_GRID = {"voxel_size": [0.25, 0.5, 0.4], "coors_range": [-1.0, -1.0, -0.8, 1.0, 1.0, 0.8]}
_GRID_CHOICES = {
    "voxel_size": [_GRID["voxel_size"], [0.3, 0.1, 2.0]],
    "coors_range": [_GRID["coors_range"], [0.0, -0.5, -1.0, 0.9, 2.0, 1.0]],
}


class _OnPoints(BundledOp):
    example_shapes = ((2, 40, 4), (2,))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        points, *point_count = arrays
        points[..., 1::2, :3] = points[..., :-1:2, :3] * 1.125  # Shared voxels, and outliers.
        for counts in point_count:
            counts[:] = [points.shape[-2] - frame for frame in range(len(counts))]


class DynamicVoxelize(_OnPoints):
    example_attributes, attribute_choices = _GRID, _GRID_CHOICES


class Voxelize(_OnPoints):
    example_attributes = _GRID | {"max_points": 3, "max_voxels": 40}
    attribute_choices = _GRID_CHOICES | {"max_points": [3, 1, 35], "max_voxels": [40, 0, 1, 500]}

    def __call__(
        self,
        points: Tensor,
        voxel_size: Sequence[float],
        coors_range: Sequence[float],
        max_points: int = 35,
        max_voxels: int = 20000,
        deterministic: bool = True,
        *,
        point_count: Tensor | None = None,
        mean: bool = False,
        padded: bool = False,
        truncate: bool = False,
    ) -> Any:
        """Like mmcv's `voxelization`, and deterministic either way.

        With `padded`, it returns the node's five outputs, whose sizes do not depend on the data.
        """
        grid = {"voxel_size": [*map(float, voxel_size)], "coors_range": [*map(float, coors_range)]}
        if -1 in (max_points, max_voxels):
            if mean or padded:
                raise Error(f"{self.name}: mean and padded need max_points and max_voxels, got -1")
            return dynamic_voxelize(points, point_count, **grid)
        limits = {"max_points": max_points, "max_voxels": max_voxels}
        outputs = super().__call__(
            points, point_count, **grid, **limits, mean=mean, truncate=truncate
        )
        if padded:
            return outputs

        voxels, indices, num_points, count, occupied = outputs
        torch = loaded_torch()
        rows: Any
        if torch.jit.is_tracing() or torch.compiler.is_compiling():
            rows = num_points.nonzero()[:, 0]  # The one data-dependent size that all runtimes have.
            assume_not_empty(rows.shape[0])
        elif (used := int(count)) >= 0:
            rows = slice(used)
        else:
            rows = slice(int(occupied.clamp(max=max_voxels).sum()))
            warnings.warn(
                f"voxelize drops the voxels beyond max_voxels={max_voxels}: raise it, or pass "
                "truncate=True if that is intended",
                stacklevel=2,
            )
        coordinates = indices[rows] if points.dim() == 3 else indices[rows, 1:].contiguous()
        return voxels[rows], coordinates, num_points[rows]


dynamic_voxelize = DynamicVoxelize.declare("dynamic_voxelize")
voxelize = Voxelize.declare("voxelize")
