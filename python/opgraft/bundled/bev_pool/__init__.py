"""BEV pooling: sums depth-weighted camera features into a bird's-eye-view grid."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import wrapt

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    import numpy as np
else:
    np = wrapt.lazy_import("numpy")


class BevPool(BundledOp):
    example_shapes = ((2, 3, 5), (2, 5, 8), (21,), (21,), (21,), (4,), (4,), (3, 5))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        depth, features, ranks_depth, ranks_feat, ranks_bev, starts, lengths, grid = arrays
        random = np.random.default_rng(0)
        ranks_depth[:] = random.integers(max(depth.size, 1), size=len(ranks_bev))
        ranks_feat[:] = random.integers(max(math.prod(features.shape[:-1]), 1), size=len(ranks_bev))
        cells = random.permutation(max(grid.prod(), len(starts)))[: len(starts)]
        owners = np.sort(random.integers(max(len(starts), 1), size=len(ranks_bev)))
        ranks_bev[:] = cells[owners] if len(cells) else -1
        lengths[:] = np.bincount(owners, minlength=len(starts))[: len(starts)]
        starts[:] = lengths.cumsum() - lengths


bev_pool = BevPool.declare("bev_pool")
