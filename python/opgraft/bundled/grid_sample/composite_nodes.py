"""Other projects' nodes that are grid_sample with some arithmetic around it."""

import math

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.grid_sample import grid_sample
from opgraft.bundled.grid_sample.nodes import MODES, settings_of
from opgraft.graph.builder import FLOAT, Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    numbered,
    required_attribute,
    typed_inputs,
)

_MAX_POOL_SIZE = 1024


def _scaled_grid(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """BEVFormer_tensorrt's grids have their coordinates on axis 1, and run from -10 to 10."""
    x, grid = typed_inputs(node, inference, 2)
    order = [0, 2, 3, 4, 1] if "3D" in node.op_type else [0, 2, 3, 1]
    grid = g.Div(g.Transpose(g.widened(grid), perm=order), 10.0)
    return NodeMatch(g.call(grid_sample, [x, grid], **settings_of(node)), THIRD_PARTY)


def _width_and_height(g: Builder, x: ir.Value) -> ir.Value:
    return g.Cast(g.extents(x, 3, 2), to=FLOAT)


def _rotation(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Turns an image [C, H, W] anticlockwise by an angle in degrees, about a centre (x, y)."""
    image, degrees, centre = typed_inputs(node, inference, 3)
    x, centre = g.unsqueezed(image, [0]), g.Reshape(g.widened(centre), [2])
    angle = g.Mul(g.Reshape(g.widened(degrees), [1]), math.pi / 180)
    cos, sin = g.Cos(angle), g.Sin(angle)

    def from_centre(axis: int, coordinate: int, shape: list[int]) -> ir.Value:
        middles = g.Add(g.Cast(g.positions(x, axis), to=FLOAT), 0.5)
        return g.Reshape(g.Sub(middles, g.Gather(centre, [coordinate])), shape)

    across = g.Mul(from_centre(3, 0, [1, 1, -1, 1]), g.Concat(cos, sin, axis=0))
    down = g.Mul(from_centre(2, 1, [1, -1, 1, 1]), g.Concat(g.Neg(sin), cos, axis=0))
    sources = g.Add(g.Add(across, down), centre)
    grid = g.Sub(g.Div(g.Mul(sources, 2.0), _width_and_height(g, x)), 1.0)
    mode = numbered("interpolation", attribute(node, "interpolation", 1), MODES[:2])
    [y] = g.call(grid_sample, [x, grid], mode=mode, padding_mode="zeros", align_corners=False)
    return NodeMatch([g.squeezed(y, [0])], THIRD_PARTY)


def _sampled_as_mmcv(g: Builder, x: ir.Value, points: ir.Value) -> ir.Value:
    """Samples at pixel positions (x, y). The edge repeats for one pixel, and beyond that is 0."""
    sizes = _width_and_height(g, x)
    grid = g.Sub(g.Div(g.Add(g.Mul(points, 2.0), 1.0), sizes), 1.0)
    is_outside = g.Cast(g.Or(g.Less(points, -1.0), g.Greater(points, sizes)), to=FLOAT)
    keep = g.unsqueezed(g.Sub(1.0, g.reduced("Max", is_outside, [3])), [1])
    [y] = g.call(grid_sample, [x, grid], padding_mode="border", align_corners=False)
    return g.Mul(g.widened(y), keep)


def _border_align(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """The largest sample along each side of a box, from that side's quarter of the channels."""
    x, boxes = typed_inputs(node, inference, 2)
    if not 1 <= (size := required_attribute(node, "pool_size", 0)) <= _MAX_POOL_SIZE:
        raise Inexact(f"its pool_size must be 1 to {_MAX_POOL_SIZE}, got {size}")
    # As fractions of the box: the top, left, bottom and right sides.
    t = np.linspace(0, 1, size + 1, dtype=np.float32)
    sides = np.stack([(t, 0 * t), (0 * t, t), (t, 0 * t + 1), (0 * t + 1, t)]).transpose(0, 2, 1)
    corners = g.Reshape(g.widened(boxes), [0, 1, -1, 1, 4])
    first, second = g.Gather(corners, [0, 1], axis=4), g.Gather(corners, [2, 3], axis=4)
    points = g.Add(first, g.Mul(g.Sub(second, first), sides[:, None]))

    images = g.Mul(g.extents(x, 0), 4)
    by_side = g.Reshape(x, g.Concat(images, [-1], g.extents(x, 2, 3), axis=0))
    points = g.Reshape(points, g.Concat(images, [-1, size + 1, 2], axis=0))
    largest = g.reduced("Max", _sampled_as_mmcv(g, by_side, points), [3])
    largest = g.Reshape(largest, g.Concat([-1, 4], g.extents(largest, 1, 2), axis=0))
    y = g.Transpose(largest, perm=[0, 2, 3, 1])
    return NodeMatch(in_type_of(x, y, g, inference), THIRD_PARTY)


def _rotated_feature_align(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Adds to each pixel the samples at the centre of its box, and with 5 points at the corners."""
    x, boxes = typed_inputs(node, inference, 2)
    if (count := attribute(node, "points", 1)) not in (1, 5):
        raise Inexact(f"its points must be 1 or 5, got {count}")
    boxes = g.Reshape(g.widened(boxes), [0, -1, 1, 5])  # Each is y, x, width, height and angle.
    points = g.Gather(boxes, [1, 0], axis=3)
    if count == 5:
        width, height, angle = (g.Gather(boxes, [column], axis=3) for column in (2, 3, 4))
        cos, sin = g.Cos(angle), g.Sin(angle)
        for length, direction, fractions in (
            (width, g.Concat(cos, sin, axis=3), [0, 0.5, -0.5, -0.5, 0.5]),
            (height, g.Concat(g.Neg(sin), cos, axis=3), [0, 0.5, 0.5, -0.5, -0.5]),
        ):
            points = g.Add(points, g.Mul(g.Mul(length, direction), [[f] for f in fractions]))
    points = g.Mul(points, required_attribute(node, "spatial_scale", 0.0))
    total = g.reduced("Sum", _sampled_as_mmcv(g, x, points), [3])
    y = g.Add(g.widened(x), g.Reshape(total, g.Shape(x)))
    return NodeMatch(in_type_of(x, y, g, inference), THIRD_PARTY)


def _crop_and_resize(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """As TensorFlow's: a box is (y1, x1, y2, x2) from 0 to 1, and a sample outside that is 0."""
    x, boxes = typed_inputs(node, inference, 2)
    sizes = [required_attribute(node, f"crop_{side}", 0) for side in ("height", "width")]
    if not 1 <= min(sizes) <= max(sizes) <= _MAX_POOL_SIZE:
        raise Inexact(f"its crop must have 1 to {_MAX_POOL_SIZE} rows and columns, got {sizes}")
    ys, xs = (np.linspace(0, 1, n) if n > 1 else [0.5] for n in sizes)
    fractions = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2).astype(np.float32)
    corners = g.Reshape(g.widened(boxes), [0, 0, 1, 4])
    first, second = g.Gather(corners, [1, 0], axis=3), g.Gather(corners, [3, 2], axis=3)
    # In this form the last sample of a box that ends at 1 is not rounded out of the image.
    points = g.Add(g.Mul(first, 1 - fractions), g.Mul(second, fractions))
    is_outside = g.Cast(g.Or(g.Less(points, 0.0), g.Greater(points, 1.0)), to=FLOAT)
    keep = g.unsqueezed(g.Sub(1.0, g.reduced("Max", is_outside, [3])), [1])
    [y] = g.call(grid_sample, [x, g.Sub(g.Mul(points, 2.0), 1.0)], align_corners=True)
    by_box = g.Transpose(g.Mul(g.widened(y), keep), perm=[0, 2, 1, 3])
    return NodeMatch(in_type_of(x, g.Reshape(by_box, [0, 0, 0, *sizes]), g, inference), THIRD_PARTY)


MAPPINGS = {
    "grid_sample": [
        *(
            NodeMapping(ANY_DOMAIN, f"GridSampler{rank}{suffix}", _scaled_grid)
            for rank in ("2D", "3D")
            for suffix in ("TRT", "TRT2")
        ),
        NodeMapping(ANY_DOMAIN, "RotateTRT", _rotation),
        NodeMapping(ANY_DOMAIN, "RotateTRT2", _rotation),
        NodeMapping(ANY_DOMAIN, "MMCVBorderAlign", _border_align),
        NodeMapping(ANY_DOMAIN, "MMCVRotatedFeatureAlign", _rotated_feature_align),
        NodeMapping(ANY_DOMAIN, "CropAndResizeDynamic", _crop_and_resize),
        NodeMapping([""], "CropAndResize", _crop_and_resize),
    ]
}
