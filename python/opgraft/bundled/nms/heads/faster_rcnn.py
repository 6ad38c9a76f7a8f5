"""The proposals of Faster R-CNN, from one map."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch, leave
from opgraft.bundled.nms import detection_nms
from opgraft.bundled.nms.heads.boxes import (
    LAST_PIXEL,
    as_columns,
    clipped,
    decoded,
    rows_at,
)
from opgraft.bundled.nms.lowering import halves
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.anchors import cells
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    positive_attribute,
    positive_numbers,
    required_attribute,
    typed_inputs,
)

_TOO_SMALL = -1e38  # The score of a proposal that is too small. It still fills a free row.


def _around_cells(
    g: Builder, deltas: ir.Value, sizes: Sequence[Any], stride: int, offset: float
) -> ir.Value:
    """Decodes deltas [images, 4 * anchors, H, W] to boxes [images, anchors * H * W, 4]."""
    grid = cells(g, g.positions(deltas, 2), g.positions(deltas, 3))
    centres = g.Add(g.Mul(g.Reshape(grid, [-1, 2]), float(stride)), offset)
    by_anchor = g.Transpose(g.Reshape(g.widened(deltas), [0, len(sizes), 4, -1]), perm=[0, 1, 3, 2])
    boxes = decoded(g, centres, np.array(sizes, np.float32)[:, None], by_anchor)
    return g.Reshape(boxes, [0, -1, 4])


def _best_proposals(
    g: Builder, boxes: ir.Value, scores: ir.Value, is_large: ir.Value, **settings: Any
) -> ir.Value:
    """`is_large` says for each box whether its width is enough, and whether its height is."""
    is_kept = g.And(*(g.Gather(is_large, [side], axis=2) for side in (0, 1)))
    ranked = g.Where(is_kept, g.Reshape(g.widened(scores), [0, -1, 1]), _TOO_SMALL)
    inputs = [g.Add(boxes, LAST_PIXEL), ranked]
    *_, indices = g.call(detection_nms, inputs, score_threshold=2 * _TOO_SMALL, **settings)
    return rows_at(g, boxes, indices)


def _sides(g: Builder, boxes: ir.Value) -> ir.Value:
    return g.Sub(*reversed(halves(g, boxes)))


def _tao_proposals(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """For TAO's Faster R-CNN. It gives (y1, x1, y2, x2) from 0 to 1."""
    scores, deltas = typed_inputs(node, inference, 2)
    roots = np.sqrt(positive_numbers(node, "anchor_ratios"))
    sizes = [(x * root, x / root) for x in positive_numbers(node, "anchor_sizes") for root in roots]
    stride = positive_attribute(node, "rpn_stride")
    limits = [positive_attribute(node, f"input_{side}") - 1.0 for side in ("width", "height")] * 2
    boxes = clipped(g, _around_cells(g, deltas, sizes, stride, stride / 2), limits)
    kept = _best_proposals(
        g,
        boxes,
        scores,
        g.Greater(_sides(g, boxes), attribute(node, "roi_min_size", 0.0)),
        iou_threshold=required_attribute(node, "nms_iou_threshold", 0.0),
        max_detections=positive_attribute(node, "post_nms_top_n"),
        candidates_per_class=positive_attribute(node, "pre_nms_top_n"),
    )
    y = g.unsqueezed(g.Gather(g.Div(kept, limits), [1, 0, 3, 2], axis=2), [3])
    return NodeMatch(in_type_of(scores, y, g, inference), THIRD_PARTY)


def _caffe_proposals(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """For Caffe's Faster R-CNN. `info` has an image's height, width and scale. It also pools."""
    scores, deltas, features, info = typed_inputs(node, inference, 4, outputs=2)
    if g.opset >= 22:
        raise Inexact("it needs MaxRoiPool, which ONNX Runtime runs only up to opset 21")
    stride, sizes = positive_attribute(node, "featureStride"), []
    for ratio in positive_numbers(node, "anchorsRatios"):
        width = math.floor(stride / math.sqrt(ratio) + 0.5)
        height = math.floor(width * ratio + 0.5)
        sizes += [(width * x, height * x) for x in positive_numbers(node, "anchorsScales")]
    info = g.Reshape(g.widened(info), [0, 1, 3])
    limits = g.Sub(g.Gather(info, [1, 0, 1, 0], axis=2), 1.0)
    boxes = clipped(g, _around_cells(g, deltas, sizes, stride, (stride - 1) / 2), limits)
    least = g.Mul(g.Gather(info, [2], axis=2), required_attribute(node, "minBoxSize", 0.0))
    kept = _best_proposals(
        g,
        boxes,
        g.Slice(scores, [len(sizes)], [2 * len(sizes)], [1]),
        g.Not(g.Less(g.Add(_sides(g, boxes), 1.0), least)),
        iou_threshold=required_attribute(node, "iouThreshold", 0.0),
        max_detections=(count := positive_attribute(node, "nmsMaxOut")),
        candidates_per_class=positive_attribute(node, "preNmsTop"),
    )
    images = g.Expand(g.unsqueezed(g.positions(kept, 0), [1]), [1, count])
    bins = [positive_attribute(node, f"pooling{axis}") for axis in "HW"]
    pooled = g.MaxRoiPool(
        g.widened(features),
        g.Reshape(g.Concat(*as_columns(g, images), kept, axis=2), [-1, 5]),
        pooled_shape=bins,
        spatial_scale=required_attribute(node, "spatialScale", 0.0),
    )
    pooled = g.Reshape(pooled, g.Concat([-1, count], g.extents(features, 1), bins, axis=0))
    outputs = in_type_of(scores, g.unsqueezed(kept, [1]), g, inference)
    outputs += in_type_of(features, pooled, g, inference)
    return NodeMatch(outputs, {**THIRD_PARTY, "tensorrt": leave("TensorRT lacks MaxRoiPool")})


MAPPINGS = [
    NodeMapping([""], "Proposal", _tao_proposals),
    NodeMapping(ANY_DOMAIN, "ProposalDynamic", _tao_proposals),
    NodeMapping(ANY_DOMAIN, "RPROI_TRT", _caffe_proposals),
]
