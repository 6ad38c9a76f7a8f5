"""The arithmetic on boxes that the heads share. A box is two corners on the last axis."""

from typing import Any

import onnx_ir as ir

from opgraft.bundled.nms.lowering import halves
from opgraft.graph.builder import INT64, Builder

LAST_PIXEL = [0.0, 0.0, 1.0, 1.0]  # Moves a second corner from the last pixel to beyond it.


def decoded(g: Builder, centres: Any, sizes: Any, deltas: ir.Value) -> ir.Value:
    """Moves the centres by a fraction of the sizes, scales the sizes, and returns corners."""
    shifts, growths = halves(g, deltas)
    middles, halved = g.Add(centres, g.Mul(shifts, sizes)), g.Mul(g.Mul(g.Exp(growths), sizes), 0.5)
    return g.Concat(g.Sub(middles, halved), g.Add(middles, halved), axis=-1)


def moved(g: Builder, anchors: ir.Value, deltas: ir.Value) -> ir.Value:
    first, second = halves(g, anchors)
    return decoded(g, g.Mul(g.Add(first, second), 0.5), g.Sub(second, first), deltas)


def clipped(g: Builder, boxes: ir.Value, limits: Any) -> ir.Value:
    return g.Min(g.Relu(boxes), limits)


def rows_at(g: Builder, rows: ir.Value, indices: ir.Value) -> ir.Value:
    """Picks each image's rows of [images, rows, 4]. An index of -1 gives zeros."""
    shifted = g.unsqueezed(g.Add(g.Cast(indices, to=INT64), 1), [2])
    return g.GatherElements(g.Pad(rows, [0, 1, 0, 0, 0, 0]), g.Expand(shifted, [1, 1, 4]), axis=1)


def boxes_as_given(g: Builder, boxes: ir.Value, labels: ir.Value, indices: ir.Value) -> ir.Value:
    """Picks the kept ones of [images, boxes, classes or 1, 4], where the op got other corners."""
    per_box, indices = g.extents(boxes, 2), g.Cast(indices, to=INT64)
    own = g.Where(g.Greater(per_box, 1), g.Cast(labels, to=INT64), 0)
    rows = g.Where(g.Less(indices, 0), -1, g.Add(g.Mul(indices, per_box), own))
    return rows_at(g, g.Reshape(boxes, [0, -1, 4]), rows)


def as_columns(g: Builder, *values: ir.Value) -> list[ir.Value]:
    return [g.unsqueezed(g.widened(each), [2]) for each in values]
