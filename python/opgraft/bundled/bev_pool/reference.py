"""BEV pooling in plain PyTorch. It uses `ranks_bev`, which makes the intervals redundant."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from opgraft.bundled.common.bilinear import at_least_fp32


def bev_pool(depth: Tensor, features: Tensor, *indices: Any) -> Tensor:
    ranks_depth, ranks_feat, ranks_bev, _, _, grid = indices
    channels, cells = features.shape[-1], math.prod(grid)
    rows = features.reshape(math.prod(features.shape[:-1]), channels)
    exists = (ranks_bev >= 0) & (ranks_bev < cells)
    for ranks, count in ((ranks_depth, depth.numel()), (ranks_feat, rows.shape[0])):
        exists = exists & (ranks >= 0) & (ranks < count)
    # Points with an invalid index go to an extra cell, which is dropped.
    weights = pad(at_least_fp32(depth).reshape(-1, 1), (0, 0, 0, 1))[ranks_depth * exists]
    terms = weights * pad(rows, (0, 0, 0, 1))[ranks_feat * exists]
    sums = terms.new_zeros(cells + 1, channels).index_add(0, ranks_bev.where(exists, cells), terms)
    return sums[:cells].view(*grid, channels).to(features.dtype)
