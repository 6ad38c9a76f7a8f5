"""scatter_reduce and segment_csr on ONNX's ScatterElements."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.bundled.common.lowering_inputs import has_floats, rank_of, type_of
from opgraft.graph.builder import INT64, Builder

Inputs = Sequence[ir.Value | None]
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


class _Scatter:
    """Reduces terms like `src` into tensors of `shape`. It skips an index out of range."""

    def __init__(
        self, g: Builder, shape: ir.Value, index: ir.Value, src: ir.Value | None, dim: int
    ) -> None:
        g.require_opset(16)
        self._g, self._dim, self._extent = g, dim, g.Gather(shape, [dim])
        self.is_float = has_floats(src)
        self._type: Any = np.dtype(np.float32) if self.is_float else type_of(src).numpy()
        is_inside = g.And(g.GreaterOrEqual(index, 0), g.Less(index, self._extent))
        self._index = g.Expand(g.Where(is_inside, index, self._extent), g.Shape(src))
        self._shape = g.ScatterElements(shape, [dim], g.Add(self._extent, 1))

    def number(self, value: float) -> np.ndarray:
        """Returns a constant of the terms' type. For integers, an infinity is the type's limit."""
        if not self.is_float and math.isinf(value):
            value = np.iinfo(self._type).max if value > 0 else np.iinfo(self._type).min
        return np.array(value, self._type)

    def __call__(self, terms: ir.Value | None, reduction: str) -> ir.Value:
        g = self._g
        g.require_opset(18 if reduction in ("max", "min") else 16)
        identity = {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf}[reduction]
        start = g.Expand(self.number(identity), self._shape)
        totals = g.ScatterElements(start, self._index, terms, axis=self._dim, reduction=reduction)
        return g.Slice(totals, [0], self._extent, [self._dim])

    def counts(self) -> ir.Value:
        return self(self._g.Expand(self.number(1), self._g.Shape(self._index)), "add")


def scatter_reduce(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    dim, reduce, includes_self = (attributes[x] for x in ("dim", "reduce", "include_self"))
    x, index, src = inputs[0], g.Cast(inputs[1], to=INT64), inputs[2]
    if attributes["wrap_negative"]:
        index = g.Where(g.Less(index, 0), g.Add(index, g.extents(x, dim)), index)
    scatter = _Scatter(g, g.Shape(x), index, src, dim)
    if scatter.is_float:
        x, src = g.widened(x), g.widened(src)

    y = scatter(src, reduction := _REDUCTIONS[reduce])
    if scatter.is_float and reduction in ("max", "min"):  # ONNX Runtime's scatter skips a NaN.
        y = g.Add(y, scatter(g.Where(g.IsNaN(src), src, 0.0), "add"))
    if includes_self:
        y = getattr(g, reduction.title())(x, y)
    if reduce == "mean" or not includes_self:
        counts = scatter.counts()
        if reduce == "mean":
            divisor = (g.Add if includes_self else g.Max)(counts, scatter.number(1))
            # Div rounds integers towards zero, and the mean rounds them down.
            y = g.Div(y if scatter.is_float else g.Sub(y, g.Mod(y, divisor)), divisor)
        y = g.Where(g.Greater(counts, scatter.number(0)), y, x)
    return g.narrowed(y, like=inputs[0]) if scatter.is_float else y


def _segment_of_each_row(g: Builder, src: ir.Value | None, indptr: ir.Value, dim: int) -> ir.Value:
    """Counts the segments that start at or before a row. `indptr` must be sorted."""
    rows = g.extents(src, dim)
    starts = g.Min(g.Max(indptr, 0), rows)
    zeros = g.Expand(0, g.ScatterElements(g.Shape(indptr), [dim], g.Add(rows, 1)))
    marks = g.ScatterElements(
        zeros, starts, g.Expand(1, g.Shape(starts)), axis=dim, reduction="add"
    )
    index = g.Sub(g.CumSum(g.Slice(marks, [0], rows, [dim]), dim), 1)
    channel_axes = list(range(dim + 1, rank_of(src)))
    return g.Unsqueeze(index, channel_axes) if channel_axes else index


def segment_csr(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    src, indptr = inputs[0], g.Cast(inputs[1], to=INT64)
    dim, reduce = rank_of(inputs[1]) - 1, attributes["reduce"]
    segments = g.Max(g.Sub(g.extents(indptr, dim), 1), 0)
    shape = g.ScatterElements(g.Shape(src), [dim], segments)
    scatter = _Scatter(g, shape, _segment_of_each_row(g, src, indptr, dim), src, dim)
    src = g.widened(src) if scatter.is_float else src

    if reduce in ("min", "max"):
        if scatter.is_float:
            src = g.Where(g.IsNaN(src), math.inf if reduce == "min" else -math.inf, src)
        zero = scatter.number(0)
        y = g.Where(g.Greater(scatter.counts(), zero), scatter(src, reduce), zero)
    else:
        y = scatter(src, "add")
        y = g.Div(y, g.Max(scatter.counts(), scatter.number(1))) if reduce == "mean" else y
    return g.narrowed(y, like=inputs[0]) if scatter.is_float else y
