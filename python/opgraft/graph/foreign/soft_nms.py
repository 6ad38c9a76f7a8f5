"""mmcv's soft NMS, as a loop that takes one box in each iteration."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import attribute, numbered, required_attribute, typed_inputs

_GONE = -3e38  # The score of a box that has been taken or dropped.
Type = ir.DataType


def soft_nms(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """Gives rows of a box and its lowered score, and the boxes' indices."""
    boxes, scores = typed_inputs(node, inference, 2, outputs=2)
    # With an offset of 1, a box's second corner is its last pixel.
    offset = float(attribute(node, "offset", 0))
    corners = g.Add(g.widened(boxes), [0.0, 0.0, offset, offset])
    count, wide = g.Gather(g.Shape(scores), 0), g.widened(scores)
    positions = g.Range(0, count, 1)
    state = [wide, g.Expand(-1, g.Shape(scores)), wide]
    body = _step(node, Builder(g.opset), corners, positions)
    _, order, lowered = g.node("Loop", [count, np.array(True), *state], {"body": body}, outputs=3)
    used = g.Reshape(g.NonZero(g.Greater(order, -1)), [-1])
    indices = g.Gather(order, used)
    [lowered] = in_type_of(boxes, g.unsqueezed(g.Gather(lowered, used), [1]), g, inference)
    return [g.Concat(g.Gather(boxes, indices), lowered, axis=1), indices]


def _step(node: ir.Node, g: Builder, corners: ir.Value, positions: ir.Value) -> ir.Graph:
    """The state has each box's score, and the index and the score of each box that was taken."""
    types = [Type.INT64, Type.BOOL, Type.FLOAT, Type.INT64, Type.FLOAT]
    inputs = [ir.val(None, dtype, [None] * (index > 1)) for index, dtype in enumerate(types)]
    iteration, _, scores, order, lowered = inputs
    best = g.Reshape(g.ArgMax(g.unsqueezed(scores, [0]), axis=1), [1])
    others = g.Mul(scores, _weights(node, g, _overlaps(g, corners, g.Gather(corners, best))))
    is_low = g.Less(others, required_attribute(node, "min_score", 0.0))
    is_gone = g.Or(g.Or(is_low, g.Equal(positions, best)), g.Equal(scores, _GONE))
    left, is_next = g.Where(is_gone, _GONE, others), g.Equal(positions, iteration)
    outputs = [
        g.Greater(g.reduced("Max", left, [0]), _GONE),
        left,
        g.Where(is_next, best, order),
        g.Where(is_next, g.Gather(scores, best), lowered),
    ]
    for output, given in zip(outputs, inputs[1:], strict=True):
        output.type, output.shape = given.type, given.shape
    # Names in a body must differ from all that are outside it.
    for index, value in enumerate([*inputs, *(each.outputs[0] for each in g.nodes)]):
        value.name = f"{node.outputs[0].name}/soft_nms_{index}"
    return ir.Graph(inputs, outputs, nodes=g.nodes, name="soft_nms")


def _overlaps(g: Builder, boxes: ir.Value, box: ir.Value) -> ir.Value:
    def area(first: ir.Value, second: ir.Value) -> ir.Value:
        return g.reduced("Prod", g.Relu(g.Sub(second, first)), [1])

    (a, b), (c, d) = ([g.Slice(x, [i], [i + 2], [1]) for i in (0, 2)] for x in (boxes, box))
    shared = area(g.Max(a, c), g.Min(b, d))
    return g.Div(shared, g.Max(g.Sub(g.Add(area(a, b), area(c, d)), shared), 1e-30))


def _weights(node: ir.Node, g: Builder, overlaps: ir.Value) -> ir.Value:
    method = numbered("method", attribute(node, "method", 1), ("naive", "linear", "gaussian"))
    if method == "gaussian":
        if (sigma := required_attribute(node, "sigma", 0.0)) <= 0:
            raise Inexact(f"its sigma must be positive, got {sigma}")
        return g.Exp(g.Div(g.Mul(overlaps, overlaps), -sigma))
    is_apart = g.Less(overlaps, required_attribute(node, "iou_threshold", 0.0))
    return g.Where(is_apart, 1.0, g.Sub(1.0, overlaps) if method == "linear" else 0.0)
