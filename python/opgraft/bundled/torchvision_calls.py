"""The torchvision ops that bundled ops stand in for. Parameters are as in their schemas."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opgraft import ops
from opgraft.bundled.deform_conv2d_nodes import IMPRECISE_PLUGIN
from opgraft.bundled.nms_nodes import SEES_5000
from opgraft.bundled.roi_align_nodes import SLOWER_PLUGIN
from opgraft.bundled.torch_calls import check_floats, faster
from opgraft.mappings import CallMappings, CallMatch, Inexact
from opgraft.op import Op


def _deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> CallMatch:
    check_floats(input, range(4, 5))
    if any(each.dtype != input.dtype for each in (weight, offset, bias)):
        raise Inexact("its tensors differ in type")
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    arguments = (input, offset, weight, bias, stride, padding, dilation)
    has_mask = settings[8]
    return CallMatch(
        lambda: ops.deform_conv2d(*arguments, mask if has_mask else None), faster(IMPRECISE_PLUGIN)
    )


def _nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> CallMatch:
    check_floats(scores)
    if dets.dtype != scores.dtype or iou_threshold < 0:
        raise Inexact("its tensors differ in type, or its threshold is negative")
    return CallMatch(lambda: ops.nms(dets, scores, iou_threshold), faster(SEES_5000))


def _roi_align(input: Tensor, rois: Tensor, spatial_scale: float, *settings: Any) -> CallMatch:
    check_floats(input, range(4, 5))
    if rois.dtype != input.dtype:
        raise Inexact("its tensors differ in type")
    arguments: Any = (input, rois, settings[:2], spatial_scale, *settings[2:])
    return CallMatch(lambda: ops.roi_align(*arguments), faster(SLOWER_PLUGIN))


_CONVERTERS: dict[str, Callable[..., CallMatch]] = {
    "deform_conv2d": _deform_conv2d,
    "nms": _nms,
    "roi_align": _roi_align,
}


def calls_of(op: Op) -> CallMappings:
    """A model that calls torchvision has imported it."""
    name = op.name.name
    function = "torchvision" in sys.modules and getattr(torch.ops.torchvision, name, None)
    return {function: _CONVERTERS[name]} if function else {}
