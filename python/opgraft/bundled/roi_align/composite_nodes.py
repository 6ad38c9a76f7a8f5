"""Other projects' nodes that are a RoIAlign with some arithmetic around it."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.roi_align import roi_align, roi_align_rotated
from opgraft.graph.builder import Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    ANY_DOMAIN,
    attribute,
    image_size,
    positive_attribute,
    required_attribute,
    typed_inputs,
)

_MAX_BINS = 2**16
_SHORTEST_SIDE = 1e-4  # In pixels. A box without a size would have no samples.
_PYRAMID_DEFAULTS = {
    "roi_coords_absolute": 1,
    "roi_coords_plusone": 0,
    "roi_coords_swap": 0,
    "roi_coords_transform": 2,
    "sampling_ratio": 0,
}
_PYRAMID_LEGACY = dict(zip(_PYRAMID_DEFAULTS, (0, 0, 1, -1, 1), strict=True))


def _columns(g: Builder, rois: ir.Value, *indices: int) -> ir.Value:
    return g.Gather(rois, list(indices), axis=-1)


def _multilevel_rotated(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Sums over the levels. A box names its image only on its own level, and elsewhere gives 0."""
    rois, *maps = typed_inputs(node, inference, max(len(node.inputs), 2))
    strides = required_attribute(node, "featmap_strides", [])
    if len(strides) < len(maps) or min(strides) <= 0:
        raise Inexact(f"it needs a positive stride for each of {len(maps)} maps, got {strides}")
    rois = g.widened(rois)
    side = g.Sqrt(g.Mul(_columns(g, rois, 3), _columns(g, rois, 4)))
    ratio = g.Add(g.Div(side, attribute(node, "finest_scale", 56.0)), 1e-6)
    sizes = _columns(g, rois, 3, 4)
    if (factor := attribute(node, "roi_scale_factor", -1.0)) > 0:
        sizes = g.Mul(sizes, factor)
    options = {
        "output_size": [attribute(node, f"output_{side}", 7) for side in ("height", "width")],
        "sampling_ratio": attribute(node, "sampling_ratio", 2),
        "aligned": bool(attribute(node, "aligned", 0)),
        "clockwise": bool(attribute(node, "clockwise", 0)),
    }
    results = []
    for level, (x, stride) in enumerate(zip(maps, map(float, strides), strict=False)):
        is_below = g.Less(ratio, 2.0**level if level else -math.inf)
        is_above = g.Not(g.Less(ratio, 2.0 ** (level + 1)))
        is_elsewhere = g.Or(is_below, is_above) if level < len(maps) - 1 else is_below
        image = g.Where(is_elsewhere, -1.0, _columns(g, rois, 0))
        at_least_a_pixel = g.Max(sizes, stride)
        own = g.Concat(
            image, _columns(g, rois, 1, 2), at_least_a_pixel, _columns(g, rois, 5), axis=1
        )
        results += g.call(roi_align_rotated, [x, own], spatial_scale=1 / stride, **options)
    return NodeMatch([functools.reduce(g.Add, results)], THIRD_PARTY)


def _deformable(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Each bin is moved by its own offset, so it becomes a box with one bin."""
    x, rois = typed_inputs(node, inference, 2, optional=1)
    height, width = (required_attribute(node, f"pooled_{each}", 0) for each in ("height", "width"))
    if min(height, width) < 1 or height * width > _MAX_BINS:
        raise Inexact(f"it must have 1 to {_MAX_BINS} bins, got {height} by {width}")
    pool = functools.partial(
        g.call,
        roi_align,
        spatial_scale=attribute(node, "spatial_scale", 1.0),
        sampling_ratio=attribute(node, "sampling_ratio", 0),
        aligned=True,
    )
    offsets = next(iter(node.inputs[2:]), None)
    if offsets is None or 0 in (inference[offsets].dims or []):
        return NodeMatch(pool([x, rois], output_size=[height, width]), THIRD_PARTY)

    rois = g.unsqueezed(g.widened(rois), [1, 2])
    corner = _columns(g, rois, 1, 2)
    size = g.Sub(_columns(g, rois, 3, 4), corner)
    counts = np.array([width, height], np.float32)
    bins = np.stack(np.meshgrid(range(width), range(height)), -1).astype(np.float32) / counts
    shifts = g.Mul(
        g.Transpose(g.widened(offsets), perm=[0, 2, 3, 1]), attribute(node, "gamma", 0.1)
    )
    first = g.Add(corner, g.Mul(size, g.Add(bins, shifts)))
    images = g.Expand(_columns(g, rois, 0), [1, height, width, 1])
    boxes = g.Concat(images, first, g.Add(first, g.Div(size, counts)), axis=3)
    [y] = pool([x, g.Reshape(boxes, [-1, 5])], output_size=[1, 1])
    y = g.Reshape(y, g.Concat([-1, height, width], g.extents(x, 1), axis=0))
    return NodeMatch([g.Transpose(y, perm=[0, 3, 1, 2])], THIRD_PARTY)


def _on_pyramid(
    g: Builder,
    maps: list[ir.Value],
    boxes: list[ir.Value],
    area: ir.Value,
    first_limit: float,
    **options: Any,
) -> ir.Value:
    """Pools [images, boxes, 4] for each level, on the first whose limit the area is not above.

    Each limit is four times the one before. A box with an area of -1 gives zeros.
    """
    images = g.Reshape(g.widened(g.positions(area, 0)), [-1, 1, 1])
    limits = [-1.0, *(first_limit * 4**level for level in range(len(maps) - 1)), 3e38]
    results = []
    for x, own, low, high in zip(maps, boxes, limits, limits[1:], strict=False):
        is_here = g.And(g.Greater(area, low), g.Not(g.Greater(area, high)))
        rois = g.Reshape(g.Concat(g.Where(is_here, images, -1.0), own, axis=2), [-1, 5])
        results += g.call(roi_align, [x, rois], aligned=True, **options)
    y = functools.reduce(g.Add, results)
    return g.Reshape(y, g.Concat(g.extents(area, 0, 1), g.extents(y, 1, 2, 3), axis=0))


def _pyramid(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """NVIDIA's, for Matterport's Mask R-CNN and for Detectron 2."""
    rois, *maps = typed_inputs(node, inference, 5)
    given = {name: attribute(node, name, x) for name, x in _PYRAMID_DEFAULTS.items()}
    height, width = image_size(node, [1024, 1024])
    first_limit = attribute(node, "fpn_scale", 224) ** 2 / (4 * height * width)
    if attribute(node, "legacy", 0):
        given, first_limit = _PYRAMID_LEGACY, 224**2 / (8 * 1024**2)
    transform, ratio = given["roi_coords_transform"], given["sampling_ratio"]
    bins = attribute(node, "pooled_size", 7)
    if not {-1: ratio == 1 and bins > 1, 0: ratio > 0, 1: True, 2: True}.get(transform):
        raise Inexact(f"it has roi_coords_transform={transform} with sampling_ratio={ratio}")
    rois, image = g.widened(rois), [float(width), float(height)]
    order = (1, 0) if given["roi_coords_swap"] else (0, 1)
    corners = [_columns(g, rois, *(first + axis for axis in order)) for first in (0, 2)]
    corners = [g.Div(each, image) if given["roi_coords_absolute"] else each for each in corners]
    start, end = (g.Clip(pick(*corners), 0.0, 1.0) for pick in (g.Min, g.Max))
    sides = g.Add(g.Sub(end, start), [given["roi_coords_plusone"] / each for each in image])

    def box_on(level: ir.Value) -> ir.Value:
        """Returns the box for which an aligned RoIAlign takes the same samples."""
        extent = g.Sub(g.widened(g.extents(level, 3, 2)), float(transform == -1))
        first, length = g.Mul(start, extent), g.Mul(g.Sub(end, start), extent)
        length = g.Mul(length, bins / (bins - 1)) if transform == -1 else length
        first = g.Add(first, 0.5) if transform < 2 else first
        first = g.Sub(first, g.Div(length, 2.0 * bins * ratio)) if transform < 1 else first
        return g.Concat(first, g.Add(first, g.Max(length, _SHORTEST_SIDE)), axis=2)

    area = g.reduced("Prod", sides, [2], keepdims=True)
    options = {"output_size": [bins, bins], "sampling_ratio": ratio}
    y = _on_pyramid(g, maps, list(map(box_on, maps)), area, first_limit, **options)
    return NodeMatch([y], THIRD_PARTY)


def _multilevel_crop(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """For TAO's Mask R-CNN. The plugin leaves a box unwritten if it is empty or off the image."""
    rois, *maps = typed_inputs(node, inference, 6)
    height, width = image_size(node, [3, 832, 1344])
    boxes = _columns(g, g.widened(rois), 1, 0, 3, 2)
    sides = g.Sub(_columns(g, boxes, 2, 3), _columns(g, boxes, 0, 1))
    is_outside = g.Or(g.Less(boxes, 0.0), g.Greater(boxes, [float(width), float(height)] * 2))
    faults = g.widened(g.Concat(is_outside, g.Not(g.Greater(sides, 0.0)), axis=2))
    is_faulty = g.Greater(g.reduced("Max", faults, [2], keepdims=True), 0.0)
    area = g.Where(is_faulty, -1.0, g.reduced("Prod", sides, [2], keepdims=True))
    on_levels = [g.Add(g.Div(boxes, 4.0 * 2**level), 0.5) for level in range(len(maps))]
    options = {"output_size": [positive_attribute(node, "pooled_size")] * 2, "sampling_ratio": 1}
    return NodeMatch([_on_pyramid(g, maps, on_levels, area, 224**2 / 4, **options)], THIRD_PARTY)


MAPPINGS = {
    "roi_align": [
        NodeMapping(ANY_DOMAIN, "MMCVDeformRoIPool", _deformable),
        NodeMapping(ANY_DOMAIN, "PyramidROIAlign_TRT", _pyramid),
        NodeMapping(ANY_DOMAIN, "MultilevelCropAndResize_TRT", _multilevel_crop),
    ],
    "roi_align_rotated": [
        NodeMapping(ANY_DOMAIN, "MMCVMultiLevelRotatedRoiAlign", _multilevel_rotated)
    ],
}
