"""Sparse convolution: two ops that build neighbour maps, the convolution, and the dense output."""

from __future__ import annotations

import math
import types
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    import numpy as np
else:
    np = wrapt.lazy_import("numpy")

_EXAMPLE_GRID = (2, 4, 5, 6)
_LISTS = ("grid", "kernel_size", "stride", "padding", "dilation", "output_shape")


def _draw_sites(indices: np.ndarray, count: np.ndarray, grid: Any, seed: int = 0) -> None:
    """Fills most rows with sites. Some are at one cell, and some outside the grid."""
    extents = np.resize(grid, indices.shape[1])
    indices[:] = np.random.default_rng(seed).integers(extents + 1, size=indices.shape)
    count[:] = len(indices) - len(indices) // 4


class _MapOp(BundledOp):
    example_attributes = types.MappingProxyType({"grid": _EXAMPLE_GRID})
    attribute_choices = types.MappingProxyType(
        {"grid": [_EXAMPLE_GRID, (1, 7, 6), (3, 9)], "fill_padding": [True]}
    )
    attributes_that_skip_writes = ("fill_padding",)

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        """A size may be one number for all axes."""
        lists = {
            name: [value]
            for name, value in attributes.items()
            if name in _LISTS and isinstance(value, int)
        }
        return super().__call__(*inputs, **{**attributes, **lists})

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        for first in range(0, len(arrays), 2):
            _draw_sites(arrays[first], arrays[first + 1], _EXAMPLE_GRID, seed=first)


class SparseNeighbours(_MapOp):
    example_shapes = ((90, 4), (1,), (60, 4), (1,))


class SparseOutputSites(_MapOp):
    example_shapes = ((40, 4), (1,))


class SparseConv(BundledOp):
    example_shapes = ((21, 16), (8, 3, 3, 16), (9, 19), (1,), (8,), (19, 8))
    attribute_choices = types.MappingProxyType({"fill_padding": [True]})
    attributes_that_skip_writes = ("fill_padding",)

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        features, _, neighbours, count = arrays[:4]
        rows = np.random.default_rng(0).integers(2 * len(features) + 1, size=neighbours.shape)
        neighbours[:] = np.where(rows < len(features), rows, -1)
        count[:] = math.ceil(0.75 * neighbours.shape[1])


class SparseToDense(BundledOp):
    example_shapes = ((40, 5), (40, 4), (1,), _EXAMPLE_GRID)

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        _draw_sites(arrays[1], arrays[2], grid=arrays[3])


sparse_neighbours = SparseNeighbours.declare("sparse_neighbours")
sparse_output_sites = SparseOutputSites.declare("sparse_output_sites")
sparse_conv = SparseConv.declare("sparse_conv")
sparse_to_dense = SparseToDense.declare("sparse_to_dense")
