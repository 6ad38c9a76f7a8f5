"""The three kinds of RoIAlign in standard ONNX.

Adaptive sampling is available only in the modes that ONNX's RoiAlign has.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.builder import INT64, Builder

Inputs = Sequence[ir.Value | None]


def _images(g: Builder, x: ir.Value, rois: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns each box's image index, or 0 if that is invalid, and whether it is valid."""
    image, count = g.Gather(rois, 0, axis=1), g.widened(g.Gather(g.Shape(x), 0))
    exists = g.And(g.Greater(image, -1.0), g.Less(image, count))
    return g.Cast(g.Where(exists, image, 0.0), to=INT64), g.Unsqueeze(exists, [1, 2, 3])


def _fixed_ratio(attributes: Mapping[str, Any], what: str) -> int:
    if attributes["sampling_ratio"] <= 0:
        raise Error(f"{what} has a standard form only with a positive sampling_ratio")
    return int(attributes["sampling_ratio"])


def _upright(
    g: Builder, x: ir.Value, rois: ir.Value, scale: float, attributes: Mapping[str, Any]
) -> ir.Value:
    # mmcv's max mode equals a maximum over smaller bins that have one sample each.
    finer = _fixed_ratio(attributes, "the mode max") if attributes["mode"] == "max" else 0
    images, exists = _images(g, x, rois)
    y = g.RoiAlign(
        x,
        g.Gather(rois, [1, 2, 3, 4], axis=1),
        images,
        coordinate_transformation_mode="half_pixel"
        if attributes["aligned"]
        else "output_half_pixel",
        mode="max" if attributes["mode"] == "max_onnx" else "avg",
        output_height=attributes["output_size"][0] * (finer or 1),
        output_width=attributes["output_size"][1] * (finer or 1),
        sampling_ratio=1 if finer else max(attributes["sampling_ratio"], 0),
        spatial_scale=scale,
    )
    if finer:
        y = g.MaxPool(y, kernel_shape=[finer] * 2, strides=[finer] * 2)
    return g.Where(exists, y, 0.0)


def roi_align(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    g.require_opset(16)
    x, rois = map(g.widened, inputs)
    return g.narrowed(_upright(g, x, rois, attributes["spatial_scale"], attributes), like=inputs[0])


def multilevel_roi_align(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    g.require_opset(16)
    rois, *maps = map(g.widened, inputs)
    images, low, high = (g.Gather(rois, columns, axis=1) for columns in ([0], [1, 2], [3, 4]))
    sides = g.Sub(high, low)
    size = g.Sqrt(g.Mul(*(g.Gather(sides, axis, axis=1) for axis in (0, 1))))
    size = g.Unsqueeze(g.Add(g.Div(size, attributes["finest_scale"]), 1e-6), [1, 2, 3])
    if (factor := attributes["roi_scale_factor"]) > 0:
        centre = g.Mul(g.Add(low, high), 0.5)
        reach = g.Sub(g.Mul(g.Add(sides, 1.0), factor / 2), 0.5)
        rois = g.Concat(images, g.Sub(centre, reach), g.Add(centre, reach), axis=1)
    y, *coarser = (
        _upright(g, x, rois, 1 / stride, attributes)
        for x, stride in zip(maps, attributes["featmap_strides"], strict=True)
    )
    for level, each in enumerate(coarser, 1):
        y = g.Where(g.GreaterOrEqual(size, 2.0**level), each, y)
    return g.narrowed(y, like=inputs[1])


def roi_align_rotated(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    g.require_opset(16)
    ratio = _fixed_ratio(attributes, "it")
    x, rois = map(g.widened, inputs)
    images, exists = _images(g, x, rois)
    height, width = (g.Gather(g.Shape(x), axis) for axis in (2, 3))
    ys, xs = _rotated_positions(g, rois, ratio, attributes)
    (has_row, down), (has_column, across) = _pair(g, ys, height), _pair(g, xs, width)

    pixels = g.Flatten(g.Transpose(x, perm=[0, 2, 3, 1]), axis=3)
    first_row = g.Unsqueeze(g.Mul(images, height), [1, 2])
    terms = [
        g.Mul(
            g.Gather(pixels, g.Add(g.Mul(g.Add(first_row, row), width), column)),
            g.Unsqueeze(g.Mul(vertical, horizontal), [3]),
        )
        for (row, vertical), (column, horizontal) in itertools.product(down, across)
    ]
    samples = functools.reduce(g.Max if attributes["mode"] == "max_onnx" else g.Add, terms)
    samples = g.Where(g.And(g.Unsqueeze(g.And(has_row, has_column), [3]), exists), samples, 0.0)
    pool = g.AveragePool if attributes["mode"] == "avg" else g.MaxPool
    y = pool(g.Transpose(samples, perm=[0, 3, 1, 2]), kernel_shape=[ratio] * 2, strides=[ratio] * 2)
    return g.narrowed(y, like=inputs[0])


def _rotated_positions(
    g: Builder, rois: ir.Value, ratio: int, attributes: Mapping[str, Any]
) -> tuple[ir.Value, ir.Value]:
    """Returns the sampling coordinates, each as [box, row of samples, column of samples]."""
    columns = [g.Unsqueeze(g.Gather(rois, index, axis=1), [1, 2]) for index in range(1, 6)]
    x, y, width, height = (g.Mul(each, attributes["spatial_scale"]) for each in columns[:4])
    if attributes["aligned"]:
        x, y = g.Sub(x, 0.5), g.Sub(y, 0.5)
    else:
        width, height = g.Max(width, 1.0), g.Max(height, 1.0)
    angle = g.Neg(columns[4]) if attributes["clockwise"] else columns[4]
    down, across = (
        (np.arange(bins * ratio, dtype=np.float32) + 0.5) / (bins * ratio) - 0.5
        for bins in attributes["output_size"]
    )
    u, v, cos, sin = g.Mul(width, across), g.Mul(height, down[:, None]), g.Cos(angle), g.Sin(angle)
    return g.Add(g.Sub(g.Mul(v, cos), g.Mul(u, sin)), y), g.Add(
        g.Add(g.Mul(v, sin), g.Mul(u, cos)), x
    )


def _pair(
    g: Builder, position: ir.Value, size: ir.Value
) -> tuple[ir.Value, list[tuple[ir.Value, ir.Value]]]:
    """Returns whether a position is near the map, and its two pixels with their weights."""
    extent = g.widened(size)
    is_near = g.And(g.GreaterOrEqual(position, -1.0), g.LessOrEqual(position, extent))
    position = g.Clip(g.Where(is_near, position, 0.0), 0.0, g.Sub(extent, 1.0))
    low, past = g.Cast(position, to=INT64), g.Sub(position, g.Floor(position))
    return is_near, [(low, g.Sub(1.0, past)), (g.Min(g.Add(low, 1), g.Sub(size, 1)), past)]
