"""Multi-scale deformable attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    import numpy as np


class MsDeformAttn(BundledOp):
    example_shapes = ((2, 24, 2, 8), (2, 2), (2,), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        value, shapes, starts, locations, _ = arrays
        share = value.shape[1] // max(len(starts), 1)
        height = max(int(share**0.5), 1)
        shapes[:] = height, share // height
        starts[:] = [share * level for level in range(len(starts))]
        locations[...] = 0.5 + 0.6 * locations


ms_deform_attn = MsDeformAttn.declare("ms_deform_attn")
