"""The nodes that the NMS ops can replace, keeping their outputs, types and padding."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import (
    FASTER_THAN_ONNX_RUNTIME,
    THIRD_PARTY,
    Inexact,
    NodeMapping,
    NodeMatch,
    take,
)
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.nms import detection_nms, multiclass_nms, nms
from opgraft.bundled.nms.lowering import ALL, halves
from opgraft.graph.builder import INT32, Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    NVIDIA_DOMAINS,
    OPEN_MMLAB_DOMAINS,
    attribute,
    numbered,
    typed_inputs,
)

LIMITED_TO_5000_BOXES = take("TensorRT's layer looks at only the best 5000 boxes")
_ADVICE = {"tensorrt": LIMITED_TO_5000_BOXES, "onnxruntime": FASTER_THAN_ONNX_RUNTIME}


def just_below(threshold: float) -> float:
    """Returns the next lower float32, so that the ops' `>` acts as `>=`."""
    return float(np.nextafter(np.float32(threshold), np.float32(-math.inf)))


def _settings(node: ir.Node, inference: Inference) -> list[Any]:
    """Returns the limit of boxes per class, the IoU threshold and the score threshold."""
    settings: list[Any] = [0, 0.0, None]
    for index, value in enumerate(node.inputs[2:5]):
        if value is not None:
            [settings[index], *_] = inference[value].contents or [None]
            if not isinstance(settings[index], int | float):
                raise Inexact("its limit or a threshold is known only at run time")
    if not 0 <= settings[1] <= 1:
        raise Inexact(f"its IoU threshold must be from 0 to 1, got {settings[1]}")
    return settings


def _is_centred(node: ir.Node, name: str) -> bool:
    return numbered(name, attribute(node, name, 0), (False, True))


def ordered_corners(g: Builder, boxes: ir.Value) -> ir.Value:
    first, second = halves(g, boxes)
    return g.Concat(g.Min(first, second), g.Max(first, second), axis=-1)


def _is_one_list(node: ir.Node, inference: Inference) -> bool:
    """Whether this is an export of torchvision's nms. Other forms become `multiclass_nms`."""
    try:
        limit, _, score = _settings(node, inference)
    except Inexact:
        return False
    is_single = (inference[node.inputs[1]].dims or [])[:2] == [1, 1]
    return (
        is_single and limit >= ALL and score is None and not attribute(node, "center_point_box", 0)
    )


def _one_list(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    boxes, scores = typed_inputs(node, inference, 2)
    if not _is_one_list(node, inference):
        return None
    boxes = ordered_corners(g, require_extent(g, inference, boxes, 2, 4, rank=3))
    inputs = [g.squeezed(boxes, [0]), g.Reshape(scores, [-1])]
    keep, _ = g.call(nms, inputs, iou_threshold=_settings(node, inference)[1])
    return NodeMatch([g.Mul(g.Reshape(keep, [-1, 1]), [0, 0, 1])], _ADVICE)


def _standard(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch | None:
    inputs = typed_inputs(node, inference, 2)
    if _is_one_list(node, inference):
        return None
    limit, iou, score = _settings(node, inference)
    selected, _ = g.call(
        multiclass_nms,
        inputs,
        max_per_class=max(limit, 0),
        iou_threshold=iou,
        score_threshold=score or 0.0,
        use_score_threshold=score is not None,
        center_boxes=_is_centred(node, "center_point_box"),
    )
    return NodeMatch([selected], _ADVICE)


def _decoded(g: Builder, boxes: ir.Value, anchors: ir.Value, is_centred: bool) -> ir.Value:
    if not is_centred:
        return g.Add(boxes, ordered_corners(g, anchors))
    (shift, growth), (centre, extent) = halves(g, boxes), halves(g, anchors)
    return g.Concat(g.Add(g.Mul(shift, extent), centre), g.Mul(extent, g.Exp(growth)), axis=-1)


def efficient_thresholds(node: ir.Node) -> dict[str, float]:
    """EfficientNMS keeps a score at its threshold, and drops an overlap at its threshold."""
    return {
        "score_threshold": just_below(attribute(node, "score_threshold", 0.5)),
        "iou_threshold": max(just_below(attribute(node, "iou_threshold", 0.5)), 0),
    }


def _efficient(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    boxes, scores = typed_inputs(node, inference, 2, optional=1, outputs=4)
    is_centred = _is_centred(node, "box_coding")
    boxes = require_extent(g, inference, boxes, -1, 4)
    if inference[scores].rank == 4:
        scores = g.Reshape(scores, [0, 0, 0])
    if attribute(node, "score_activation", 0):
        scores = g.Sigmoid(scores)
    boxes = boxes if is_centred else ordered_corners(g, boxes)
    if anchors := next(iter(node.inputs[2:]), None):
        rank = inference[node.inputs[0]].rank
        if rank is None:
            raise Inexact("the rank of its boxes is not known")
        boxes = _decoded(g, boxes, g.unsqueezed(anchors, [2]) if rank == 4 else anchors, is_centred)
    count, kept, best, labels, _ = g.call(
        detection_nms,
        [boxes, scores],
        **efficient_thresholds(node),
        max_detections=attribute(node, "max_output_boxes", 100),
        background_class=attribute(node, "background_class", -1),
        class_agnostic=bool(attribute(node, "class_agnostic", 0)),
        center_boxes=is_centred,
    )
    labels = g.Mul(labels, g.Cast(g.Greater(labels, np.int32(-1)), to=INT32))
    return NodeMatch([g.unsqueezed(count, [1]), kept, best, labels], THIRD_PARTY)


def _batched(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Maps mmdeploy's batched NMS. `is_normalized` is ignored, as it is in mmdeploy's kernels."""
    count = 3 if attribute(node, "return_index", 0) else 2
    boxes, scores = typed_inputs(node, inference, 2, outputs=count)
    # The op tells rotated boxes from upright ones by this extent.
    width = 5 if node.op_type == "TRTBatchedRotatedNMS" else 4
    checked = require_extent(g, inference, boxes, -1, width)
    quota = attribute(node, "topk", -1)
    _, kept, best, labels, indices = g.call(
        detection_nms,
        [checked, scores],
        score_threshold=attribute(node, "score_threshold", 0.0),
        iou_threshold=attribute(node, "iou_threshold", 0.0),
        max_detections=attribute(node, "keep_topk", 0),
        background_class=attribute(node, "background_label_id", 0),
        candidates_per_class=quota if quota > 0 else -1,
    )
    if attribute(node, "clip_boxes", 1):
        low, high = np.array([0, 1], (inference[boxes].dtype or ir.DataType.FLOAT).numpy())
        kept = g.Min(g.Max(kept, low), high)
    outputs = [g.Concat(kept, g.unsqueezed(best, [2]), axis=2), labels]
    if count == 3:
        # With a box for each class, the plugin numbers the boxes class by class.
        size, per_class = (g.Cast(g.Gather(g.Shape(boxes), axis), to=INT32) for axis in (1, 2))
        stride = g.Where(g.Greater(per_class, np.int32(1)), size, np.int32(0))
        outputs.append(
            g.Where(g.Less(labels, np.int32(0)), indices, g.Add(g.Mul(labels, stride), indices))
        )
    return NodeMatch(outputs, THIRD_PARTY)


NMS = [NodeMapping([""], "NonMaxSuppression", _one_list)]
MULTICLASS_NMS = [NodeMapping([""], "NonMaxSuppression", _standard)]
DETECTION_NMS = [
    NodeMapping(NVIDIA_DOMAINS, "EfficientNMS_TRT", _efficient),
    NodeMapping(OPEN_MMLAB_DOMAINS, "TRTBatchedNMS", _batched),
    NodeMapping(OPEN_MMLAB_DOMAINS, "TRTBatchedRotatedNMS", _batched),
]
MAPPINGS = {"nms": NMS, "multiclass_nms": MULTICLASS_NMS, "detection_nms": DETECTION_NMS}
