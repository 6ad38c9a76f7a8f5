"""The proposals and the detections of Mask R-CNN, as Matterport and NVIDIA's TAO have it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, NodeMapping, NodeMatch
from opgraft.bundled.nms import detection_nms
from opgraft.bundled.nms.heads.boxes import (
    LAST_PIXEL,
    as_columns,
    clipped,
    moved,
    rows_at,
)
from opgraft.bundled.nms.nodes import just_below
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    image_size,
    positive_attribute,
    required_attribute,
    typed_inputs,
)

_DEVIATIONS = [0.1, 0.1, 0.2, 0.2]
_LOWEST_SCORE = 0.01  # The Mask R-CNN plugins write no row at or below it.
_STRIDES = (4, 8, 16, 32, 64)
_MAX_GROWTH = math.log(1000 / 16)
_MATTERPORT_IMAGE, _TAO_IMAGE = [3, 1024, 1024], [3, 832, 1344]


def _anchors(image: list[int], stride: int, start: int, shapes: Sequence[Any]) -> np.ndarray:
    """Returns (y1, x1, y2, x2) in pixels. `shapes` are (height, width), in units of 8 strides."""
    centres = np.stack(np.meshgrid(*(range(start, n, stride) for n in image), indexing="ij"), -1)
    centres, halved = centres[:, :, None], 4 * stride * np.array(shapes)
    return np.concatenate([centres - halved, centres + halved], -1).reshape(-1, 4).astype("float32")


def _matterport_boxes(g: Builder, anchors: ir.Value, deltas: ir.Value) -> ir.Value:
    return clipped(g, moved(g, anchors, g.Mul(deltas, _DEVIATIONS)), 1.0)


def _tao_boxes(node: ir.Node, g: Builder, anchors: ir.Value, deltas: ir.Value) -> ir.Value:
    limited = g.Min(deltas, [3e38, 3e38, _MAX_GROWTH, _MAX_GROWTH])
    boxes = g.Sub(moved(g, g.Add(anchors, LAST_PIXEL), limited), LAST_PIXEL)
    return clipped(g, boxes, [side - 1.0 for side in image_size(node, _TAO_IMAGE)] * 2)


def _mask_rcnn_nms(
    node: ir.Node, g: Builder, boxes: ir.Value, scores: ir.Value, **settings: Any
) -> list[ir.Value]:
    """Returns the boxes, their scores and their classes."""
    settings["iou_threshold"] = required_attribute(node, "iou_threshold", 0.0)
    settings["max_detections"] = positive_attribute(node, "keep_topk")
    return g.call(detection_nms, [boxes, scores], **settings)[1:4]


def _matterport_proposals(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    scores, deltas = typed_inputs(node, inference, 2)
    image = image_size(node, _MATTERPORT_IMAGE)
    shapes = [(1 / math.sqrt(ratio), math.sqrt(ratio)) for ratio in (0.5, 1, 2)]
    pixels = np.concatenate([_anchors(image, stride, 0, shapes) for stride in _STRIDES])
    anchors = g.Div(g.Sub(pixels, LAST_PIXEL), [side - 1.0 for side in image] * 2)
    kept, *_ = _mask_rcnn_nms(
        node,
        g,
        _matterport_boxes(g, anchors, g.Reshape(g.widened(deltas), [0, 0, 4])),
        g.Gather(g.Reshape(g.widened(scores), [0, 0, 2]), [1], axis=2),
        score_threshold=_LOWEST_SCORE,
        candidates_per_class=positive_attribute(node, "prenms_topk"),
    )
    return NodeMatch(in_type_of(scores, kept, g, inference), THIRD_PARTY)


def _multilevel_proposals(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """For TAO's Mask R-CNN. Each level has its deltas, its scores and its own NMS."""
    inputs = typed_inputs(node, inference, 2 * len(_STRIDES))
    image, shapes, levels = image_size(node, _TAO_IMAGE), [(1, 1), (0.7, 1.4), (1.4, 0.7)], []
    for stride, deltas, scores in zip(_STRIDES, inputs[::2], inputs[1::2], strict=True):
        anchors = g.constant(_anchors(image, stride, stride // 2, shapes))
        boxes, best, _ = _mask_rcnn_nms(
            node,
            g,
            _tao_boxes(node, g, anchors, g.Reshape(g.widened(deltas), [0, 0, 4])),
            g.Reshape(g.widened(scores), [0, 0, 1]),
            score_threshold=just_below(attribute(node, "fg_threshold", 0.0)),
            candidates_per_class=positive_attribute(node, "prenms_topk"),
        )
        levels.append((boxes, best))
    boxes, best = (g.Concat(*each, axis=1) for each in zip(*levels, strict=True))
    _, indices = g.top_k(best, g.constant([positive_attribute(node, "keep_topk")]), axis=1)
    return NodeMatch(in_type_of(inputs[0], rows_at(g, boxes, indices), g, inference), THIRD_PARTY)


def _detections(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Gives rows (box, class, score). Only Matterport's lets the background be a box's best."""
    deltas, scores, rois = typed_inputs(node, inference, 3)
    classes = positive_attribute(node, "num_classes")
    offsets = g.Reshape(g.widened(deltas), [0, 0, classes, 4])
    scores, rois = g.Reshape(g.widened(scores), [0, 0, classes]), g.unsqueezed(g.widened(rois), [2])
    if node.op_type == "DetectionLayer_TRT":
        boxes = _matterport_boxes(g, rois, offsets)
        scores = g.Where(g.Equal(g.ArgMax(scores, axis=2), 0), 0.0, scores)
    else:
        boxes = _tao_boxes(node, g, rois, g.Mul(offsets, _DEVIATIONS))
    threshold = max(just_below(required_attribute(node, "score_threshold", 0.0)), _LOWEST_SCORE)
    kept, best, labels = _mask_rcnn_nms(
        node, g, boxes, scores, score_threshold=threshold, background_class=0, best_class_only=True
    )
    rows = g.Concat(kept, *as_columns(g, labels, best), axis=2)
    return NodeMatch(in_type_of(deltas, rows, g, inference), THIRD_PARTY)


MAPPINGS = [
    NodeMapping(ANY_DOMAIN, "ProposalLayer_TRT", _matterport_proposals),
    NodeMapping(ANY_DOMAIN, "MultilevelProposeROI_TRT", _multilevel_proposals),
    NodeMapping(ANY_DOMAIN, "DetectionLayer_TRT", _detections),
    NodeMapping(ANY_DOMAIN, "GenerateDetection_TRT", _detections),
]
