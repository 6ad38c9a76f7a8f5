"""The workloads on which `opgraft bench` times nms and detection_nms."""

import functools
from typing import TYPE_CHECKING

import torch
import wrapt
from torch import Tensor

from opgraft.bundled.common.case import Case
from opgraft.bundled.nms import detection_nms, nms

if TYPE_CHECKING:
    import torchvision
else:
    torchvision = wrapt.lazy_import("torchvision")


_SCORE_THRESHOLD, _IOU_THRESHOLD, _MAX_DETECTIONS = 0.25, 0.45, 300


def clustered_boxes(count: int, per_cluster: int) -> tuple[Tensor, Tensor]:
    """Returns boxes clustered around objects in a 640-pixel image, and each box's object."""
    objects = torch.randperm(count) // per_cluster
    centres = 640 * torch.rand(count, 2)[objects]
    sizes = 20 + 100 * torch.rand(count, 2)[objects]
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
    return corners + 0.06 * sizes.repeat(1, 2) * torch.randn(count, 4), objects


def _torchvision_nms(boxes: Tensor, scores: Tensor) -> Tensor:
    return torchvision.ops.nms(boxes.float(), scores.float(), _IOU_THRESHOLD)  # type: ignore[no-any-return]


def _plain(count: int, per_cluster: int) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        boxes, _ = clustered_boxes(count + extra, per_cluster)
        return boxes.to(device, dtype), torch.rand(len(boxes)).to(device, dtype)

    return Case(
        f"{count} boxes in clusters of {per_cluster}",
        nms,
        make_inputs,
        _torchvision_nms,
        peer_name="torchvision",
        is_capturable=False,  # PyTorch has to read the count on the host.
        peer_is_capturable=False,
        peer_is_compilable=False,
        ours=functools.partial(nms, iou_threshold=_IOU_THRESHOLD),
    )


def _with_torchvision(boxes: Tensor, scores: Tensor) -> Tensor:
    """Returns each image's detections as indices. Boxes are offset by class, as in YOLO's code."""
    found = boxes.new_full((len(boxes), _MAX_DETECTIONS), -1, dtype=torch.int32)
    for image in range(len(boxes)):
        index, label = (scores[image] > _SCORE_THRESHOLD).nonzero().unbind(1)
        apart = boxes[image, index].float() + 1024 * torch.stack([label % 9, label // 9] * 2, 1)
        kept = index[_torchvision_nms(apart, scores[image, index, label])[:_MAX_DETECTIONS]]
        found[image, : kept.shape[0]] = kept
    return found


def _ours(boxes: Tensor, scores: Tensor) -> Tensor:
    thresholds = {"score_threshold": _SCORE_THRESHOLD, "iou_threshold": _IOU_THRESHOLD}
    return detection_nms(boxes, scores, max_detections=_MAX_DETECTIONS, **thresholds)[4]  # type: ignore[no-any-return]


def _detection(images: int, candidates: int) -> Case:
    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        boxes, objects = zip(
            *(clustered_boxes(8400 + extra, 10) for _ in range(images)), strict=True
        )
        scores = 0.2 * torch.rand(images, 8400 + extra, 80, device=device)
        for image, each in enumerate(objects):
            index = (each < candidates // 10).nonzero()[:, 0]
            scores[image, index, each[index] % 80] = (0.26 + 0.7 * torch.rand(candidates)).to(
                device
            )
        # Rounded to quarter pixels, so that adding the class offsets is exact.
        return (torch.stack(boxes).mul(4).round() / 4).to(device, dtype), scores.to(dtype)

    return Case(
        f"{images}x8400x80, {candidates} candidates",
        detection_nms,
        make_inputs,
        _with_torchvision,
        peer_name="torchvision",
        peer_is_capturable=False,
        peer_is_compilable=False,
        ours=_ours,
    )


CASES = [
    *(_detection(images, candidates) for candidates in (320, 8200) for images in (1, 8)),
    _plain(5000, 42),
    _plain(30000, 3),
]
