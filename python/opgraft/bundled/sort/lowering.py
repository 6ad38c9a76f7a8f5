"""sort and topk on ONNX's TopK, and unique on its Unique. Neither node defines the order of NaN."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.bundled.common.lowering_inputs import has_floats
from opgraft.graph.builder import FLOAT, INT32, INT64, Builder

Inputs = Sequence[ir.Value | None]


def _best(g: Builder, x: ir.Value | None, k: ir.Value, dim: int, largest: bool) -> list[ir.Value]:
    g.require_opset(12)
    keys = x
    if has_floats(x):  # A NaN takes the place of infinity, and that of the largest finite number.
        wide = g.widened(x)
        keys = g.Where(g.IsNaN(wide), math.inf, g.Min(wide, np.finfo(np.float32).max))
    _, indices = g.node("TopK", [keys, k], {"axis": dim, "largest": largest}, outputs=2)
    return [g.GatherElements(x, indices, axis=dim), indices]


def sort(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> list[ir.Value]:
    dim = attributes["dim"]
    return _best(g, inputs[0], g.extents(inputs[0], dim), dim, attributes["descending"])


def topk(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> list[ir.Value]:
    k = g.Reshape(g.Cast(inputs[1], to=INT64), [1])
    return _best(g, inputs[0], k, attributes["dim"], attributes["largest"])


def _without_nan(g: Builder, rows: ir.Value) -> ir.Value:
    """Returns rows of the same order: each number becomes a pair, of which NaN's is (inf, 1).

    A last column tells the rows apart that have a NaN, since such rows are all distinct.
    """
    is_nan = g.IsNaN(rows)
    flags = g.Cast(is_nan, to=FLOAT)
    pairs = [g.Unsqueeze(each, [2]) for each in (g.Where(is_nan, math.inf, rows), flags)]
    has_nan = g.Sign(g.reduced("Sum", flags, [1], keepdims=True))
    number = g.Mul(g.CumSum(has_nan, 0), has_nan)
    return g.Concat(g.Flatten(g.Concat(*pairs, axis=2), axis=1), number, axis=1)


def unique(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> list[ir.Value]:
    g.require_opset(13)
    [x] = inputs
    rows = g.Flatten(x, axis=1)
    keys = _without_nan(g, g.widened(rows)) if has_floats(x) else g.Cast(rows, to=INT64)
    _, first, inverse, counts = g.node("Unique", [keys], {"axis": 0}, outputs=4)
    values, count = g.Gather(x, first), g.Shape(first)
    if attributes["padded"]:
        missing = g.Sub(g.extents(x, 0), count)
        values, counts, first = (_padded(g, each, missing) for each in (values, counts, first))
    return [values, inverse, counts, first, g.Cast(g.Squeeze(count), to=INT32)]


def _padded(g: Builder, value: ir.Value, rows: ir.Value) -> ir.Value:
    none = g.Mul(g.Shape(value), 0)
    return g.Pad(value, g.Concat(none, g.ScatterElements(none, [0], rows), axis=0))
