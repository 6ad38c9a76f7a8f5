"""RoIAlign: upright, rotated, and over several feature maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opgraft.bundled.common.op import BundledOp, loaded_torch
from opgraft.bundled.common.sizes import Sizes, per_axis

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


class _Pooling(BundledOp):
    def refine_example(self, arrays: list[np.ndarray]) -> None:
        x, rois = arrays[:2] if arrays[0].ndim == 4 else arrays[1::-1]
        rois[:, 0] = (rois[:, 0] + 1) / 2.1 * len(x) // 1
        rois[:, 1:5] = (rois[:, 1:5] + [0.9, 0.9, 1.5, 1.5]) * 3
        if rois.shape[1] == 5:
            rois[:, 3:] += rois[:, 1:3]


class RoiAlign(_Pooling):
    example_shapes = ((2, 8, 9, 11), (3, 5))

    def __call__(
        self,
        input: Tensor,
        boxes: Tensor | Sequence[Tensor],
        output_size: Sizes = 7,
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        mode: str = "avg",
    ) -> Any:
        """Like `torchvision.ops.roi_align`. `boxes` is [R, 5], or an [R, 4] for each image."""
        if isinstance(boxes, list | tuple):
            torch = loaded_torch()
            pad = torch.nn.functional.pad
            boxes = torch.cat([pad(each, (1, 0), value=image) for image, each in enumerate(boxes)])
        return super().__call__(
            input,
            boxes,
            output_size=per_axis(output_size, 2, 7),
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            mode=mode,
        )


class RoiAlignRotated(_Pooling):
    example_shapes = ((2, 8, 9, 11), (3, 6))

    def __call__(
        self,
        input: Tensor,
        rois: Tensor,
        output_size: Sizes = 7,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
        mode: str = "avg",
    ) -> Any:
        """Like mmcv's `roi_align_rotated`."""
        return super().__call__(
            input,
            rois,
            output_size=per_axis(output_size, 2, 7),
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            clockwise=clockwise,
            mode=mode,
        )


class MultilevelRoiAlign(_Pooling):
    example_shapes = ((3, 5), (2, 8, 9, 11), (2, 8, 5, 6), (2, 8, 3, 3), (2, 8, 2, 2))

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        super().refine_example(arrays)
        rois = arrays[0]
        for level in range(1, 4):
            rois[level::4, 3:] *= 10 << level

    def __call__(
        self, rois: Tensor, maps: Sequence[Tensor], output_size: Sizes = 7, **attributes: Any
    ) -> Any:
        return super().__call__(
            rois, list(maps), output_size=per_axis(output_size, 2, 7), **attributes
        )


roi_align = RoiAlign.declare("roi_align")
roi_align_rotated = RoiAlignRotated.declare("roi_align_rotated")
multilevel_roi_align = MultilevelRoiAlign.declare("multilevel_roi_align")
