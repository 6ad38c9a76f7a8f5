"""RAFT's lookup in its pyramid of correlation volumes."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    from torch import Tensor


class CorrelationLookup(BundledOp):
    example_shapes = ((2, 3, 4, 2), (24, 1, 9, 11), (24, 1, 4, 5))
    value_ranges = types.MappingProxyType({"positions": (-6, 16)})

    def __call__(
        self,
        positions: Tensor,
        volumes: Sequence[Tensor],
        radius: int = 4,
        align_corners: bool = False,
    ) -> Any:
        """Like `index_pyramid` of torchvision's `CorrBlock`, but `positions` is [N, H, W, 2]."""
        return super().__call__(
            positions, list(volumes), radius=radius, align_corners=align_corners
        )


correlation_lookup = CorrelationLookup.declare("correlation_lookup")
