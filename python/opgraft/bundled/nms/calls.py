"""torchvision's nms, with the parameters of its schema, and its batched_nms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opgraft.base.mappings import CallMatch, FunctionMapping, Inexact, everywhere, take
from opgraft.bundled.common.call_reading import BreakEven, check_floats, faster, fits_none
from opgraft.bundled.nms import nms
from opgraft.bundled.nms.nodes import LIMITED_TO_5000_BOXES

_BREAK_EVEN = BreakEven(cpu=1000, cuda=64)  # In boxes.
_BRANCHES = everywhere(take("it branches on the number of boxes, which an export cannot"))


def _nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> CallMatch:
    check_floats(scores)
    if dets.dtype != scores.dtype or iou_threshold < 0:
        raise Inexact("its tensors differ in type, or its threshold is negative")
    return CallMatch(
        lambda: nms(dets, scores, iou_threshold),
        faster(LIMITED_TO_5000_BOXES),
        lambda: _BREAK_EVEN.is_above(scores.numel(), scores),
    )


def _batched(arguments: Mapping[str, Any]) -> CallMatch:
    boxes, scores, classes, threshold = arguments.values()
    check_floats(boxes, range(2, 3))
    check_floats(scores)

    def run() -> Tensor:
        """Moves the classes apart, as torchvision does. In fp32, since 16 bits cannot hold that."""
        corners = boxes.float()
        finite = torch.where(corners.abs() < 1e30, corners, 0).flatten()
        ends = torch.cat([finite, finite.new_zeros(1)])
        offsets = classes.float() * (ends.max() - ends.min() + 1)
        return nms(corners + offsets[:, None], scores.float(), threshold)  # type: ignore[no-any-return]

    return CallMatch(run, _BRANCHES)


def _probe(arguments: Mapping[str, Any]) -> dict[str, Any]:
    numbers = torch.rand(6, 64, generator=torch.Generator().manual_seed(0))
    numbers = numbers.to(arguments["boxes"].device)
    boxes = torch.cat([numbers[:2], numbers[:2] + numbers[2:4] + 1]).T
    return {**arguments, "boxes": boxes, "scores": numbers[4], "idxs": (numbers[5] * 3).long()}


MAPPINGS = {"nms": {"torchvision::nms": _nms}}
_BATCHED_NMS = ("torchvision.ops.boxes", "batched_nms")
FUNCTIONS = {"nms": [FunctionMapping(fits_none, _batched, _probe, _BATCHED_NMS)]}
