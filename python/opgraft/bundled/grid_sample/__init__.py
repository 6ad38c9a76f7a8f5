"""Samples an image or a volume at given points."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

from opgraft.bundled.common.op import BundledOp

if TYPE_CHECKING:
    from torch import Tensor


class GridSample(BundledOp):
    # The op defines what huge and non-finite coordinates give. PyTorch, its reference, does not.
    value_ranges = types.MappingProxyType({"grid": (-3, 3)})

    def __call__(
        self,
        input: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = None,
    ) -> Any:
        """Like `F.grid_sample`. Bicubic also takes 5-D inputs."""
        return super().__call__(
            input, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
        )


grid_sample = GridSample.declare("grid_sample")
