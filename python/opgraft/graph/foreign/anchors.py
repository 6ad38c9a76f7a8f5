"""NVIDIA's plugins that make SSD's prior boxes: [images, 2, 4 * boxes, 1], with their variances."""

import math

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import Builder
from opgraft.graph.foreign.detector_layers import for_each_image
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import attribute, positive_numbers, typed_inputs

Size = tuple[float, float]  # A width and a height.
_SMALLEST_SCALE = 0.1  # Of the first box on TensorFlow's first layer.


def cells(g: Builder, rows: ir.Value, columns: ir.Value) -> ir.Value:
    """Returns the position (x, y) of each cell, as floats of shape [rows, columns, 1, 2]."""
    y = g.Mul(g.Reshape(g.widened(rows), [-1, 1, 1, 1]), [0.0, 1.0])
    return g.Add(y, g.Mul(g.Reshape(g.widened(columns), [-1, 1, 1]), [1.0, 0.0]))


def _size(side: float, ratio: float) -> Size:
    return side * math.sqrt(ratio), side / math.sqrt(ratio)


def _boxes(g: Builder, centres: ir.Value, sizes: list[Size]) -> ir.Value:
    halves = np.array(sizes, np.float32) / 2
    return g.Concat(g.Sub(centres, halves), g.Add(centres, halves), axis=3)


def _with_variances(node: ir.Node, g: Builder, boxes: ir.Value) -> ir.Value:
    variances = g.Expand(positive_numbers(node, "variance", 4), g.Shape(boxes))
    return g.Reshape(g.Concat(boxes, variances, axis=0), [1, 2, -1, 1])


def _caffe_sizes(node: ir.Node) -> list[Size]:
    smallest, ratios = positive_numbers(node, "minSize"), [1.0]
    has_largest, has_ratios = (attribute(node, name, []) for name in ("maxSize", "aspectRatios"))
    largest = positive_numbers(node, "maxSize", len(smallest)) if has_largest else []
    for ratio in positive_numbers(node, "aspectRatios") if has_ratios else ():
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if attribute(node, "flip", 0) else [ratio]
    sizes = []
    for index, side in enumerate(smallest):
        square, *others = (_size(side, ratio) for ratio in ratios)
        larger = [_size(math.sqrt(side * each), 1) for each in largest[index : index + 1]]
        sizes += [square, *larger, *others]
    return sizes


def prior_boxes(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """Caffe's. An image size or a step of 0 is taken from the inputs' shapes."""
    features, image = typed_inputs(node, inference, 2)
    given = [float(attribute(node, f"img{axis}", 0)) for axis in "WH"]
    extent = g.constant(given) if all(given) else g.widened(g.extents(image, 3, 2))
    given = [attribute(node, f"step{axis}", 0.0) for axis in "WH"]
    step = given if all(given) else g.Div(extent, g.widened(g.extents(features, 3, 2)))
    grid = cells(g, g.positions(features, 2), g.positions(features, 3))
    centres = g.Mul(g.Add(grid, attribute(node, "offset", 0.0)), step)
    boxes = g.Div(_boxes(g, centres, _caffe_sizes(node)), g.Concat(extent, extent, axis=0))
    boxes = g.Clip(boxes, 0.0, 1.0) if attribute(node, "clip", 0) else boxes
    y = for_each_image(g, _with_variances(node, g, boxes), features)
    return in_type_of(features, y, g, inference)


def grid_anchors(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """TensorFlow's, with an output for each layer. An input gives only the number of images."""
    count, is_rectangular = attribute(node, "numLayers", 6), "Rect" in node.op_type
    ratios = positive_numbers(node, "aspectRatios")
    if count < 2 or count != len(node.outputs) or len(ratios) < 3:
        raise Inexact("it needs two layers or more, an output for each, and three aspect ratios")
    shapes = positive_numbers(node, "featureMapShapes", count * (1 + is_rectangular))
    low, high = attribute(node, "minSize", 0.2), attribute(node, "maxSize", 0.95)
    if min(low, high) <= 0:
        raise Inexact(f"its minSize and maxSize must be positive, got {low} and {high}")
    scales, outputs = [*np.linspace(low, high, count), 1.0], []
    for layer, (rows, columns) in enumerate(np.reshape(shapes, (count, -1))[:, [0, -1]]):
        if layer == 0:
            sizes = list(map(_size, (_SMALLEST_SCALE, low, low), ratios))
        else:
            between = math.sqrt(scales[layer] * scales[layer + 1])
            sizes = [*(_size(scales[layer], ratio) for ratio in ratios), _size(between, 1)]
        grid = cells(g, g.Range(0, int(rows), 1), g.Range(0, int(columns), 1))
        centres = g.Div(g.Add(grid, 0.5), [float(columns), float(rows)])
        y = _with_variances(node, g, _boxes(g, centres, sizes))
        if images := next(iter(node.inputs), None):
            [y] = in_type_of(images, for_each_image(g, y, images), g, inference)
        outputs.append(y)
    return outputs
