"""SSD's head, as Caffe and TensorFlow have it."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.nms import detection_nms
from opgraft.bundled.nms.heads.boxes import as_columns, boxes_as_given, clipped, moved
from opgraft.bundled.nms.lowering import halves
from opgraft.bundled.nms.nodes import ordered_corners
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    numbered,
    positive_attribute,
    required_attribute,
    typed_inputs,
)

_CODINGS = ("corner", "centre and size", "corner and size", "TensorFlow's")


def _ssd_boxes(node: ir.Node, g: Builder, deltas: ir.Value, priors: ir.Value) -> ir.Value:
    """Returns [images, priors, classes or 1, 4]."""
    coding = numbered("codeType", attribute(node, "codeType", 3), _CODINGS)
    if "Dynamic" not in node.op_type and attribute(node, "isBatchAgnostic", 1):
        priors = g.Gather(priors, [0])
    priors = g.Reshape(g.widened(priors), [0, 2, -1, 1, 4])
    anchors, variances = (g.Gather(priors, index, axis=1) for index in (0, 1))
    is_shared = required_attribute(node, "shareLocation", 0)
    per_prior = 1 if is_shared else positive_attribute(node, "numClasses")
    deltas = g.Reshape(g.widened(deltas), [0, -1, per_prior, 4])
    if coding == "TensorFlow's":
        return moved(g, anchors, g.Mul(g.Gather(deltas, [1, 0, 3, 2], axis=3), variances))
    if not attribute(node, "varianceEncodedInTarget", 0):
        deltas = g.Mul(deltas, variances)
    if coding == "centre and size":
        return moved(g, anchors, deltas)
    if coding == "corner and size":
        first, second = halves(g, anchors)
        deltas = g.Mul(deltas, g.Concat(*[g.Sub(second, first)] * 2, axis=3))
    return g.Add(anchors, deltas)


def _ssd(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Gives rows (image, class, score, box), and counts whose floats hold the bits of an int32."""
    inputs = typed_inputs(node, inference, 3, outputs=2)
    if sorted(order := attribute(node, "inputOrder", [0, 2, 1])) != [0, 1, 2]:
        raise Inexact(f"its inputOrder must have 0, 1 and 2, got {order}")
    if not required_attribute(node, "isNormalized", 0):
        raise Inexact("its boxes must be normalised, since it clips them to 1")
    deltas, scores, priors = (inputs[index] for index in order)
    boxes, limit = _ssd_boxes(node, g, deltas, priors), positive_attribute(node, "keepTopK")
    scores = g.Reshape(g.widened(scores), [0, -1, positive_attribute(node, "numClasses")])
    count, _, best, labels, indices = g.call(
        detection_nms,
        [
            ordered_corners(g, boxes),
            g.Sigmoid(scores) if attribute(node, "confSigmoid", 0) else scores,
        ],
        score_threshold=required_attribute(node, "confidenceThreshold", 0.0),
        iou_threshold=required_attribute(node, "nmsThreshold", 0.0),
        max_detections=limit,
        background_class=required_attribute(node, "backgroundLabelId", 0),
        candidates_per_class=positive_attribute(node, "topK"),
    )
    images = g.Expand(g.unsqueezed(g.positions(scores, 0), [1]), [1, limit])
    kept = clipped(g, boxes_as_given(g, boxes, labels, indices), 1.0)
    rows = g.unsqueezed(g.Concat(*as_columns(g, images, labels, best), kept, axis=2), [1])
    bits = np.arange(limit + 1, dtype=np.int32).view(np.float32).reshape(-1, 1, 1, 1)
    return NodeMatch([*in_type_of(deltas, rows, g, inference), g.Gather(bits, count)], THIRD_PARTY)


MAPPINGS = [
    NodeMapping(ANY_DOMAIN, "NMS_TRT", _ssd),
    NodeMapping(ANY_DOMAIN, "NMSDynamic_TRT", _ssd),
]
