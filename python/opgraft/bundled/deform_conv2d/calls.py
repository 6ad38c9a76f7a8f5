"""The torchvision op that deform_conv2d can replace. Parameters are those of its schema."""

from typing import Any

from torch import Tensor

from opgraft.base.mappings import CallMatch, Inexact
from opgraft.bundled.common.call_reading import BreakEven, check_floats, faster
from opgraft.bundled.deform_conv2d import deform_conv2d
from opgraft.bundled.deform_conv2d.nodes import IMPRECISE_PLUGIN

_BREAK_EVEN = BreakEven(cpu=1 << 16, cuda=1 << 26)  # In offsets of a group, times channels.


def _deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> CallMatch:
    check_floats(input, range(4, 5))
    if any(each.dtype != input.dtype for each in (weight, offset, bias)):
        raise Inexact("its tensors differ in type")
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    arguments = (input, offset, weight, bias, stride, padding, dilation)
    groups, offset_groups, has_mask = settings[6:]
    if has_mask and mask.dtype != input.dtype:
        raise Inexact("its tensors differ in type")
    # The op takes both counts from the shapes, so it would not notice that they disagree.
    if (
        weight.dim() != 4
        or offset.dim() != 4
        or weight.shape[1] * groups != input.shape[1]
        or 2 * offset_groups * weight.shape[2] * weight.shape[3] != offset.shape[1]
    ):
        raise Inexact("its numbers of groups do not fit its tensors")
    return CallMatch(
        lambda: deform_conv2d(*arguments, mask if has_mask else None),
        faster(IMPRECISE_PLUGIN),
        lambda: _BREAK_EVEN.is_above(
            offset.numel() // max(offset_groups, 1) * input.shape[1], input
        ),
    )


MAPPINGS = {"deform_conv2d": {"torchvision::deform_conv2d": _deform_conv2d}}
