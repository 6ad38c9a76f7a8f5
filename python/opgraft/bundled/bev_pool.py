from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opgraft.op import Op

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir
    from torch import Tensor

    from opgraft.graph.builder import Builder


class BevPool(Op):
    """Its reference and its standard form go by `ranks_bev`, which the intervals only repeat."""

    rtx_lacks = "a ScatterElements that adds"
    example_shapes = ((2, 3, 5), (2, 5, 8), (21,), (21,), (21,), (4,), (4,), (3, 5))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        import numpy as np

        depth, features, ranks_depth, ranks_feat, ranks_bev, starts, lengths, grid = arrays
        random = np.random.default_rng(0)
        ranks_depth[:] = random.integers(max(depth.size, 1), size=len(ranks_bev))
        ranks_feat[:] = random.integers(max(math.prod(features.shape[:-1]), 1), size=len(ranks_bev))
        cells = random.permutation(max(grid.prod(), len(starts)))[: len(starts)]
        owners = np.sort(random.integers(max(len(starts), 1), size=len(ranks_bev)))
        ranks_bev[:] = cells[owners] if len(cells) else -1
        lengths[:] = np.bincount(owners, minlength=len(starts))[: len(starts)]
        starts[:] = lengths.cumsum() - lengths

    @staticmethod
    def reference(depth: Tensor, features: Tensor, *indices: Any) -> Tensor:
        from torch.nn.functional import pad

        from opgraft.bundled.bilinear import at_least_fp32

        ranks_depth, ranks_feat, ranks_bev, _, _, grid = indices
        channels, cells = features.shape[-1], math.prod(grid)
        rows = features.reshape(math.prod(features.shape[:-1]), channels)
        exists = (ranks_bev >= 0) & (ranks_bev < cells)
        for ranks, count in ((ranks_depth, depth.numel()), (ranks_feat, rows.shape[0])):
            exists = exists & (ranks >= 0) & (ranks < count)
        # What is left out goes to one more cell.
        weights = pad(at_least_fp32(depth).reshape(-1, 1), (0, 0, 0, 1))[ranks_depth * exists]
        terms = weights * pad(rows, (0, 0, 0, 1))[ranks_feat * exists]
        sums = terms.new_zeros(cells + 1, channels).index_add(
            0, ranks_bev.where(exists, cells), terms
        )
        return sums[:cells].view(*grid, channels).to(features.dtype)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        g = graph
        g.require_opset(16)
        depth, features = map(g.widened, inputs[:2])
        at, row, cell, grid = (g.Cast(inputs[index], to=7) for index in (2, 3, 4, 7))
        rows = g.Flatten(features, axis=-1)
        terms = g.Mul(g.Gather(g.Reshape(depth, [-1, 1]), at), g.Gather(rows, row))
        channels = g.Gather(g.Shape(rows), [1])
        zeros = g.Expand(0.0, g.Concat(g.ReduceProd(grid), channels, axis=0))
        cells = g.Expand(g.Unsqueeze(cell, [1]), g.Shape(terms))
        sums = g.ScatterElements(zeros, cells, terms, reduction="add")
        return [g.narrowed(g.reshaped(sums, grid, channels), like=inputs[1])]
