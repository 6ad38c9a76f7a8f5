"""The sparse ops in standard ONNX. Cells are matched by Unique, which TensorRT lacks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.bundled.sparse_conv.geometry import Geometry, cell_strides
from opgraft.graph.builder import INT32, INT64, Builder

Inputs = Sequence[ir.Value | None]
_OPSET = 16


def _has_overflowed(g: Builder, count: ir.Value | None, capacity: ir.Value) -> ir.Value:
    count = g.Cast(count, to=INT64)
    return g.Or(g.Less(count, 0), g.Greater(count, capacity))


def _rows_in_use(g: Builder, count: ir.Value | None, capacity: ir.Value) -> ir.Value:
    is_counted = g.Less(g.Range(0, g.Squeeze(capacity), 1), g.Cast(count, to=INT64))
    return g.And(is_counted, g.Not(_has_overflowed(g, count, capacity)))


def _all_columns(g: Builder, condition: ir.Value, columns: int) -> ir.Value:
    """Avoids ReduceMin and MatMul, since ONNX Runtime mishandles some empty tensors in both."""
    return functools.reduce(g.And, (g.Gather(condition, i, axis=-1) for i in range(columns)))


def _cells(g: Builder, sites: ir.Value, grid: Any, columns: int, exists: ir.Value) -> ir.Value:
    """Numbers the sites' cells. Those that do not exist or are outside the grid get -1."""
    is_inside = _all_columns(g, g.And(g.GreaterOrEqual(sites, 0), g.Less(sites, grid)), columns)
    cell = g.Gather(sites, 0, axis=-1)
    for axis in range(1, columns):
        cell = g.Add(g.Mul(cell, g.Gather(grid, axis)), g.Gather(sites, axis, axis=-1))
    return g.Where(g.And(exists, is_inside), cell, -1)


def _own_cells(
    g: Builder, indices: ir.Value | None, count: ir.Value | None, grid: Any, columns: int
) -> ir.Value:
    in_use = _rows_in_use(g, count, g.extents(indices, 0))
    return _cells(g, g.Cast(indices, to=INT64), grid, columns, in_use)


def _first_rows(g: Builder, cells: ir.Value, wanted: ir.Value) -> ir.Value:
    """For each wanted cell, the first row of `cells` that has it, or -1."""
    both = g.Concat(cells, g.Reshape(wanted, [-1]), [-1], axis=0)
    _, firsts, inverse = g.node("Unique", [both], {}, outputs=3)
    rows = g.Gather(firsts, g.Slice(inverse, g.Shape(cells), [-1]))
    rows = g.reshaped(rows, g.Shape(wanted))
    return g.Where(g.And(g.Less(rows, g.Shape(cells)), g.GreaterOrEqual(wanted, 0)), rows, -1)


def _source_cells(
    g: Builder, geometry: Geometry, indices: ir.Value | None, count: ir.Value | None
) -> ir.Value:
    """Returns [rows, taps]: the input cell that each tap of each output site reads, or -1."""
    grid, columns = list(geometry.grid), len(geometry.grid)
    own = _own_cells(g, indices, count, list(geometry.output_grid), columns)
    exists = g.Unsqueeze(g.GreaterOrEqual(own, 0), [1])
    sites = g.Unsqueeze(g.Cast(indices, to=INT64), [1])
    steps, offsets = geometry.steps(), geometry.offsets()
    if not geometry.transposed:
        return _cells(g, g.Add(g.Mul(sites, steps), offsets), grid, columns, exists)
    coarse = g.Div(scaled := g.Sub(sites, offsets), steps)
    is_whole = _all_columns(g, g.Equal(g.Mul(coarse, steps), scaled), columns)
    return _cells(g, coarse, grid, columns, g.And(exists, is_whole))


def sparse_neighbours(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    g.require_opset(_OPSET)
    geometry = Geometry.of(attributes)
    cells = _own_cells(g, inputs[0], inputs[1], list(geometry.grid), len(geometry.grid))
    wanted = _source_cells(g, geometry, inputs[2], inputs[3])
    return g.Cast(g.Transpose(_first_rows(g, cells, wanted)), to=INT32)


def sparse_output_sites(
    g: Builder, inputs: Inputs, attributes: Mapping[str, Any]
) -> list[ir.Value]:
    g.require_opset(_OPSET)
    geometry, (indices, count) = Geometry.of(attributes), inputs
    rows = g.extents(indices, 0)
    capacity = g.Min(g.Mul(rows, geometry.fan_out()), geometry.max_outputs(attributes["capacity"]))
    targets = g.Reshape(_source_cells(g, geometry.inverse(), indices, count), [-1])
    # The -1 in front is the first to come, so that it can be cut off.
    cells = g.node("Unique", [g.Concat([-1], targets, axis=0)], {"sorted": 0})[0]
    cells = g.Slice(cells, [1], g.Shape(cells))

    needed = g.Shape(cells)
    found = g.Where(g.Greater(needed, capacity), g.Neg(needed), needed)
    passed_on = g.Neg(g.Abs(g.Cast(count, to=INT64)))
    found = g.Where(_has_overflowed(g, count, rows), passed_on, found)
    cells = g.Unsqueeze(g.Slice(cells, [0], kept := g.Max(found, 0)), [1])
    sites = g.Mod(g.Div(cells, cell_strides(geometry.output_grid)), list(geometry.output_grid))
    padding = g.Expand(-1, g.Concat(g.Sub(capacity, kept), [len(geometry.grid)], axis=0))
    outputs = [g.Cast(x, to=INT32) for x in (g.Concat(sites, padding, axis=0), found)]
    return [*outputs, sparse_neighbours(g, [indices, count, *outputs], attributes)]


def _with_zero_row(g: Builder, features: ir.Value | None) -> ir.Value:
    """Appends a row of zeros, which the index -1 then reads."""
    zeros = g.Expand(0.0, g.Concat([1], g.extents(features, 1), axis=0))
    return g.Concat(g.widened(features), zeros, axis=0)


def sparse_conv(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    """Unlike the kernels, this multiplies a missing neighbour's zeros by the weights."""
    g.require_opset(_OPSET)
    features, weight, neighbours, count, *terms = inputs
    in_use = g.Unsqueeze(_rows_in_use(g, count, capacity := g.extents(neighbours, 1)), [1])
    sources = g.Cast(g.Transpose(neighbours), to=INT64)
    exists = g.And(g.GreaterOrEqual(sources, 0), g.Less(sources, g.extents(features, 0)))
    columns = g.Gather(_with_zero_row(g, features), g.Where(g.And(exists, in_use), sources, -1))
    matrix = g.Transpose(g.Flatten(g.widened(weight)))
    y = g.MatMul(g.reshaped(columns, capacity, g.extents(matrix, 0)), matrix)
    for term in filter(None, terms):
        y = g.Add(y, g.widened(term))
    if (slope := attributes["negative_slope"]) != 1:
        y = g.Relu(y) if slope == 0 else g.LeakyRelu(y, alpha=float(slope))
    y = g.Where(_has_overflowed(g, count, capacity), math.nan, g.Where(in_use, y, 0.0))
    return g.narrowed(y, like=features)


def sparse_to_dense(g: Builder, inputs: Inputs, attributes: object = None) -> ir.Value:
    g.require_opset(_OPSET)
    features, indices, count, grid = inputs
    shapes = (x.shape[-1] for x in (indices, grid) if x is not None and x.shape is not None)
    if (columns := next((x for x in shapes if isinstance(x, int)), None)) is None:
        raise Error("its standard form needs to know the number of columns of indices")
    grid = g.Cast(grid, to=INT64)
    every_cell = g.Range(0, g.ReduceProd(grid, keepdims=0), 1)
    rows = _first_rows(g, _own_cells(g, indices, count, grid, columns), every_cell)
    y = g.Gather(_with_zero_row(g, features), g.reshaped(rows, grid))
    y = g.Where(_has_overflowed(g, count, g.extents(indices, 0)), math.nan, y)
    return g.narrowed(g.Transpose(y, perm=[0, columns, *range(1, columns)]), like=features)
