"""mmcv's layers that rearrange or average the regions of a map."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.builder import INT64, Builder
from opgraft.graph.foreign.layers import in_type_of
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import (
    attribute,
    numbered,
    positive_attribute,
    required_attribute,
    typed_inputs,
)


def psa_mask(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """A pixel's channels are a window around it. They become a map of the whole image."""
    [x] = typed_inputs(node, inference, 1)
    distributes = numbered("psa_type", required_attribute(node, "psa_type", 0), (False, True))
    if len(size := required_attribute(node, "mask_size", [0, 0])) != 2 or min(size) < 1:
        raise Inexact(f"its mask_size must be two positive numbers, got {size}")
    beyond = size[0] * size[1]  # A channel of zeros is added there.

    def channels(axis: int, stride: int) -> ir.Value:
        """The share of one axis in the channel, as [y, x of the map, y, x of the pixel]."""
        positions, extent = g.positions(x, 2 + axis), size[axis]
        offset = g.Add(g.Sub(g.unsqueezed(positions, [1]), positions), (extent - 1) // 2)
        is_inside = g.And(g.Greater(offset, -1), g.Less(offset, extent))
        return g.unsqueezed(g.Where(is_inside, g.Mul(offset, stride), beyond), [1 - axis, 3 - axis])

    index = g.Add(channels(0, size[1]), channels(1, 1))
    index = g.Flatten(g.Where(g.Less(index, beyond), index, beyond), axis=2)
    index = g.Expand(index, g.Concat(g.extents(x, 0), [1, 1], axis=0))
    y = g.GatherElements(g.Pad(g.Reshape(x, [0, 0, -1]), [0, 0, 0, 0, 1, 0]), index, axis=1)
    y = g.Transpose(y, perm=[0, 2, 1]) if distributes else y
    return [g.Reshape(y, g.Concat([0, 0], g.extents(x, 2, 3), axis=0))]


def precise_roi_pool(node: ir.Node, g: Builder, inference: Inference) -> list[ir.Value]:
    """The mean of the bilinear surface over each bin, which is a matrix product along each axis."""
    x, rois = typed_inputs(node, inference, 2)
    height, width = (positive_attribute(node, f"pooled_{side}") for side in ("height", "width"))
    rois = g.unsqueezed(g.widened(rois), [1])
    scaled = g.Mul(rois, attribute(node, "spatial_scale", 1.0))

    def weights(column: int, bins: int, axis: int) -> ir.Value:
        """Returns [boxes, bins, pixels]."""
        start, end = (g.Gather(scaled, [each], axis=2) for each in (column, column + 2))
        step = g.Div(g.Relu(g.Sub(end, start)), float(bins))
        edges = g.Add(start, g.Mul(step, np.arange(bins + 1, dtype=np.float32)[:, None]))
        t = g.Clip(g.Sub(edges, g.widened(g.positions(x, axis))), -1.0, 1.0)
        integrals = g.Sub(t, g.Mul(g.Mul(t, g.Abs(t)), 0.5))  # Of a pixel's hat function.
        areas = g.Sub(
            g.Slice(integrals, [1], [bins + 1], [1]), g.Slice(integrals, [0], [bins], [1])
        )
        return g.Div(areas, g.Max(step, 1e-30))

    # The images are stacked, so that no box needs a copy of its own.
    is_own = g.Equal(g.Cast(g.Gather(rois, [0], axis=2), to=INT64), g.positions(x, 0))
    down = g.Mul(g.unsqueezed(weights(2, height, 2), [2]), g.unsqueezed(g.widened(is_own), [3]))
    stacked = g.Flatten(g.Transpose(g.widened(x), perm=[0, 2, 1, 3]), axis=2)
    rows = g.MatMul(g.Flatten(down, axis=2), stacked)
    rows = g.Reshape(rows, g.Concat([-1, height], g.extents(x, 1, 3), axis=0))
    across = g.unsqueezed(g.Transpose(weights(1, width, 3), perm=[0, 2, 1]), [1])
    return in_type_of(x, g.Transpose(g.MatMul(rows, across), perm=[0, 2, 1, 3]), g, inference)
