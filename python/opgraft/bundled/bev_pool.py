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
    def reference(*inputs: Any) -> Tensor:
        from opgraft.bundled.bev_pool_reference import bev_pool

        return bev_pool(*inputs)

    def lower(
        self, graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value]:
        from opgraft.bundled.bev_pool_lowering import lower

        return [lower(graph, inputs)]
