"""Other projects' NMS nodes whose boxes or results have to be converted for the ops."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.nms import detection_nms, nms
from opgraft.bundled.nms.heads import faster_rcnn, mask_rcnn, ssd
from opgraft.bundled.nms.heads.boxes import boxes_as_given, rows_at
from opgraft.bundled.nms.nodes import efficient_thresholds, ordered_corners
from opgraft.graph.builder import INT32, INT64, Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    known_rank,
    known_type,
    numbered,
    positive_attribute,
    required_attribute,
    typed_inputs,
)

_UNUSED = -3e38  # The score of a row without a box.


def _mmcv(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """With an offset of 1, a box's second corner is its last pixel."""
    boxes, scores = typed_inputs(node, inference, 2)
    boxes = require_extent(g, inference, boxes, 1, 4, rank=2)
    if offset := attribute(node, "offset", 0):
        boxes = g.Add(g.widened(boxes), [0.0, 0.0, offset, offset])
    threshold = required_attribute(node, "iou_threshold", 0.0)
    return NodeMatch(g.call(nms, [boxes, scores], iou_threshold=threshold)[:1], THIRD_PARTY)


def _rotated(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Gives rows (image, class, box), as NonMaxSuppression does. Each class becomes an image."""
    boxes, scores = typed_inputs(node, inference, 2)
    boxes = g.unsqueezed(require_extent(g, inference, boxes, 2, 5, rank=3), [1])
    boxes = g.Expand(boxes, g.Concat(g.Shape(scores), [5], axis=0))
    *_, kept = g.call(
        detection_nms,
        [g.Reshape(g.Flatten(boxes, axis=2), g.Concat([0], g.extents(scores, 2), [5], axis=0)),
         g.unsqueezed(g.Flatten(scores, axis=2), [2])],
        score_threshold=required_attribute(node, "score_threshold", 0.0),
        iou_threshold=required_attribute(node, "iou_threshold", 0.0),
        max_detections=-1,
    )  # fmt: skip
    kept = g.Reshape(g.Cast(kept, to=INT64), g.Shape(scores))
    places = g.Transpose(g.NonZero(g.Greater(kept, -1)))
    indices = g.unsqueezed(g.GatherND(kept, places), [1])
    return NodeMatch([g.Concat(g.Gather(places, [0, 1], axis=1), indices, axis=1)], THIRD_PARTY)


def _nvidia_batched(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    boxes, scores = typed_inputs(node, inference, 2, outputs=4)
    boxes = require_extent(g, inference, boxes, 3, 4, rank=4)
    if inference[scores].rank == 4:
        scores = g.Reshape(scores, [0, 0, 0])
    compared = ordered_corners(g, g.widened(boxes))
    if not required_attribute(node, "isNormalized", 0):
        if not attribute(node, "caffeSemantics", 1):
            raise Inexact("without caffeSemantics, it measures areas and overlaps differently")
        compared = g.Add(compared, [0.0, 0.0, 1.0, 1.0])
    count, _, best, labels, indices = g.call(
        detection_nms,
        [compared, scores],
        score_threshold=required_attribute(node, "scoreThreshold", 0.0),
        iou_threshold=required_attribute(node, "iouThreshold", 0.0),
        max_detections=required_attribute(node, "keepTopK", 0),
        background_class=required_attribute(node, "backgroundLabelId", 0),
        candidates_per_class=required_attribute(node, "topK", 0),
    )
    kept = boxes_as_given(g, boxes, labels, indices)
    dtype = known_type(inference, node.inputs[0])
    if attribute(node, "clipBoxes", 1):
        kept = g.Clip(kept, *np.array([0, 1], dtype.numpy()))
    count = g.unsqueezed(count, [1]) if "Dynamic" in node.op_type else count
    return NodeMatch([count, kept, best, g.Cast(labels, to=int(dtype))], THIRD_PARTY)


def _combined(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """TensorFlow's CombinedNonMaxSuppression. It limits each class, so each becomes an image."""
    boxes, scores = typed_inputs(node, inference, 2, outputs=4)
    total = attribute(node, "max_total_size", 100)
    each = attribute(node, "max_output_size_per_class", -1)
    if total < 1 or each == 0:
        raise Inexact("its limits must be positive")
    boxes = require_extent(g, inference, boxes, -1, 4)
    boxes = g.unsqueezed(boxes, [2]) if known_rank(inference, node.inputs[0]) == 3 else boxes
    scores = g.Transpose(g.Reshape(scores, [0, 0, 0]), perm=[0, 2, 1])
    boxes = g.Transpose(ordered_corners(g, boxes), perm=[0, 2, 1, 3])
    boxes = g.Expand(boxes, g.Concat(g.Shape(scores), [4], axis=0))
    limit = min(each, total) if each > 0 else total
    _, kept, best, _, indices = g.call(
        detection_nms,
        [
            g.Reshape(g.Flatten(boxes, axis=2), [0, -1, 4]),
            g.unsqueezed(g.Flatten(scores, axis=2), [2]),
        ],
        max_detections=limit,
        **efficient_thresholds(node),
    )
    by_image = g.Concat(g.extents(scores, 0), [-1], axis=0)
    ranked = g.Reshape(g.Where(g.Less(indices, np.int32(0)), _UNUSED, g.widened(best)), by_image)
    rows = g.constant([total])
    if attribute(node, "pad_per_class", 0) and each > 0:
        rows = g.Where(g.Less(g.extents(ranked, 1), rows), g.extents(ranked, 1), rows)
    best, order = g.top_k(g.Pad(ranked, [0, 0, 0, total], _UNUSED), rows, axis=1)
    is_used = g.Greater(best, _UNUSED)
    kept = rows_at(g, g.Reshape(kept, g.Concat(by_image, [4], axis=0)), g.Where(is_used, order, -1))
    dtype = known_type(inference, node.inputs[0])
    if attribute(node, "clip_boxes", 0):
        kept = g.Clip(kept, *np.array([0, 1], dtype.numpy()))
    count = g.reduced("Sum", g.Cast(is_used, to=INT32), [1], keepdims="Explicit" in node.op_type)
    labels = g.Cast(g.Where(is_used, g.Div(order, limit), 0), to=INT32)
    best = g.Cast(g.Where(is_used, best, 0.0), to=int(dtype))
    return NodeMatch([count, kept, best, labels], THIRD_PARTY)


def _efficient_indices(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Gives the rows (image, class, box) of all images in one list, whose last row repeats."""
    boxes, scores = typed_inputs(node, inference, 2)
    is_centred = numbered("center_point_box", attribute(node, "center_point_box", 0), (False, True))
    boxes = require_extent(g, inference, boxes, -1, 4)
    count, _, _, labels, indices = g.call(
        detection_nms,
        [boxes if is_centred else ordered_corners(g, boxes), g.Reshape(scores, [0, 0, 0])],
        max_detections=(limit := positive_attribute(node, "max_output_boxes_per_class")),
        center_boxes=is_centred,
        **efficient_thresholds(node),
    )
    count = g.Cast(count, to=INT64)
    ends, flat = g.CumSum(count, 0), g.positions(g.Reshape(labels, [-1]), 0)
    last = g.Sub(g.Gather(ends, -1), 1)
    flat = g.unsqueezed(g.Where(g.Less(flat, last), flat, last), [1])
    is_before = g.Cast(g.Not(g.Greater(ends, flat)), to=INT64)  # For each row, the earlier images.
    image = g.reduced("Sum", is_before, [1], keepdims=True)
    place = g.Add(flat, g.reduced("Sum", g.Mul(is_before, g.Sub(limit, count)), [1], keepdims=True))
    columns = (g.Gather(g.Reshape(x, [-1]), place) for x in (labels, indices))
    rows = g.Concat(g.Cast(image, to=INT32), *columns, axis=1)
    return NodeMatch([g.Where(g.Less(last, 0), np.int32(0), rows)], THIRD_PARTY)


MAPPINGS = {
    "nms": [NodeMapping(["mmcv"], "NonMaxSuppression", _mmcv)],
    "detection_nms": [
        NodeMapping(["mmdeploy"], "NMSRotated", _rotated),
        NodeMapping(ANY_DOMAIN, "BatchedNMS_TRT", _nvidia_batched),
        NodeMapping(ANY_DOMAIN, "BatchedNMSDynamic_TRT", _nvidia_batched),
        NodeMapping(ANY_DOMAIN, "EfficientNMS_Explicit_TF_TRT", _combined),
        NodeMapping(ANY_DOMAIN, "EfficientNMS_Implicit_TF_TRT", _combined),
        NodeMapping(ANY_DOMAIN, "EfficientNMS_ONNX_TRT", _efficient_indices),
        *ssd.MAPPINGS,
        *faster_rcnn.MAPPINGS,
        *mask_rcnn.MAPPINGS,
    ],
}
