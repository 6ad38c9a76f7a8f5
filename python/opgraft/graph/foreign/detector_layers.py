"""NVIDIA's plugins for the layers of Caffe, Darknet and TensorFlow detectors."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    attribute,
    find_attribute,
    positive_attribute,
    required_attribute,
    typed_inputs,
)


def for_each_image(g: Builder, x: ir.Value, images: ir.Value) -> ir.Value:
    """Repeats `x`, of shape [1, C, H, W], for each item on the first axis of `images`."""
    return g.Expand(x, g.Concat(g.extents(images, 0), [1, 1, 1], axis=0))


def batch_tile(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    images, x = typed_inputs(node, inference, 2)
    items = g.Reshape(x, g.Concat([-1], g.extents(x, -3, -2, -1), axis=0))
    return [for_each_image(g, g.Gather(items, [0]), images)]


def with_coordinates(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """Appends a channel of y and one of x, from -1 to 1, if the image is square.

    The plugin mixes up the height and the width of other images, and so does this.
    """
    [x] = typed_inputs(node, inference, 1)
    height, width = (g.Gather(g.Shape(x), axis) for axis in (2, 3))
    pixels = g.Range(0, g.Mul(height, width), 1)
    within = g.Sub(pixels, g.Mul(g.Div(pixels, height), height))
    channels = [
        g.Sub(g.Div(g.widened(g.Mul(index, 2)), g.widened(g.Sub(extent, 1))), 1.0)
        for index, extent in ((g.Div(pixels, width), width), (within, height))
    ]
    both = g.Reshape(g.Concat(*channels, axis=0), g.Concat([1, 2], g.extents(x, 2, 3), axis=0))
    return [g.Concat(x, *in_type_of(x, for_each_image(g, both, x), g, inference), axis=1)]


def flatten_and_join(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    inputs = typed_inputs(node, inference, max(len(node.inputs), 1))
    if (axis := required_attribute(node, "axis", 0)) != 1:
        raise Inexact(f"its axis must be 1, got {axis}: for others the plugin reads past an image")
    return [g.unsqueezed(g.Concat(*map(g.Flatten, inputs), axis=1), [2, 3])]


def l2_norm(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    [x] = typed_inputs(node, inference, 1)
    wide, axes = g.widened(x), [1, 2, 3] if attribute(node, "acrossSpatial", 0) else [1]
    squares = g.reduced("Sum", g.Mul(wide, wide), axes, keepdims=True)
    y = g.Div(wide, g.Sqrt(g.Add(squares, required_attribute(node, "eps", 0.0))))
    weights = np.array(required_attribute(node, "weights", []), np.float32)
    # Across space, the plugin divides by a channel's own weight.
    scale = g.Div if axes != [1] and not attribute(node, "channelShared", 0) else g.Mul
    return in_type_of(x, scale(y, weights.reshape(-1, 1, 1)), g, inference)


def reorg(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """Darknet's is a SpaceToDepth of the input's memory, read as fewer and larger channels."""
    [x] = typed_inputs(node, inference, 1)
    stride = positive_attribute(node, "stride")
    deeper, wider = [1, stride**2, 1, 1], [1, 1, stride, stride]
    y = g.SpaceToDepth(g.Reshape(x, g.Div(g.Mul(g.Shape(x), wider), deeper)), blocksize=stride)
    return [g.Reshape(y, g.Div(g.Mul(g.Shape(x), deeper), wider))]


def region(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """YOLOv2's activations: sigmoids of the centre and the objectness, a softmax of the classes."""
    [x] = typed_inputs(node, inference, 1)
    if attribute(node, "coords", 4) != 4 or find_attribute(node, "smTree") is not None:
        raise Inexact("it must have 4 coords, and no tree of classes")
    anchors, classes = (positive_attribute(node, name) for name in ("num", "classes"))
    rows = g.Transpose(g.Reshape(g.widened(x), [0, anchors, 5 + classes, -1]), perm=[0, 1, 3, 2])
    box, logits = g.Slice(rows, [0], [5], [3]), g.Slice(rows, [5], [5 + classes], [3])
    box = g.Where(np.array([1, 1, 0, 0, 1], bool), g.Sigmoid(box), box)
    y = g.Transpose(g.Concat(box, g.Softmax(logits, axis=3), axis=3), perm=[0, 1, 3, 2])
    return in_type_of(x, g.Reshape(y, g.Shape(x)), g, inference)


def boxes_of_detections(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    return [g.Slice(*typed_inputs(node, inference, 1), [0], [4], [2])]
