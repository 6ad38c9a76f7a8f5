"""Voxelization in standard ONNX. It follows the reference, with TopK as the stable sort."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.bundled.voxelize.grid import cells_per_axis
from opgraft.graph.builder import FLOAT, INT32, INT64, Builder

Inputs = Sequence[ir.Value | None]


def _rank(g: Builder, points: ir.Value | None) -> int:
    if (rank := g.rank(points)) is None:
        raise Error("the rank of its points must be known")
    return rank


def dynamic_voxelize(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> ir.Value:
    g.require_opset(13)
    points, point_count = inputs
    size, limits = attributes["voxel_size"], attributes["coors_range"]
    zyx = g.Gather(g.widened(points), [2, 1, 0], axis=-1)
    cells = g.Floor(g.Div(g.Sub(zyx, np.float32(limits[2::-1])), np.float32(size[::-1])))
    extents = np.array(cells_per_axis(size, limits)[::-1], np.float32)
    is_inside = g.And(g.GreaterOrEqual(cells, 0.0), g.Less(cells, extents))
    is_inside = g.Greater(g.reduced("Min", g.Cast(is_inside, to=FLOAT), [-1], True), 0.0)
    if point_count is not None:
        counts = g.Reshape(g.Cast(point_count, to=INT64), [-1, 1, 1][: _rank(g, points)])
        is_inside = g.And(is_inside, g.Less(g.Unsqueeze(g.positions(cells, -2), [1]), counts))
    return g.Cast(g.Where(is_inside, cells, -1.0), to=INT32)


class _Groups(NamedTuple):
    """Each of these is [B, N], with the points sorted by cell."""

    order: ir.Value
    is_inside: ir.Value
    ranks: ir.Value
    """How many points of its voxel came before each point."""
    numbers: ir.Value
    """How many voxels of its frame came before its voxel."""
    is_first: ir.Value


def _group(g: Builder, keys: ir.Value) -> _Groups:
    keys, order = g.node("TopK", [keys, g.extents(keys, 1)], {"largest": 0}, outputs=2)
    zeros, positions = g.Mul(keys, 0), g.positions(keys, 1)
    previous = g.Gather(keys, g.Max(g.Sub(positions, 1), 0), axis=1)
    is_start = g.Cast(g.Not(g.Equal(keys, previous)), to=INT64)
    runs = g.CumSum(is_start, 1)
    starts = g.ScatterElements(zeros, runs, g.Mul(positions, is_start), axis=1, reduction="add")
    starts = g.GatherElements(starts, runs, axis=1)
    # The first run holds the points outside the grid, of which there is always one.
    is_first = g.ScatterElements(zeros, order, is_start, axis=1)
    firsts = g.GatherElements(order, starts, axis=1)
    numbers = g.GatherElements(g.CumSum(is_first, 1, exclusive=1), firsts, axis=1)
    return _Groups(order, g.Greater(runs, 0), g.Sub(positions, starts), numbers, is_start)


def voxelize(g: Builder, inputs: Inputs, attributes: Mapping[str, Any]) -> list[ir.Value]:
    g.require_opset(16)
    max_points, max_voxels = attributes["max_points"], attributes["max_voxels"]
    points, cells = g.widened(inputs[0]), g.Cast(dynamic_voxelize(g, inputs, attributes), to=INT64)
    if _rank(g, inputs[0]) == 2:
        points, cells = g.Unsqueeze(points, [0]), g.Unsqueeze(cells, [0])
    one_more = [0, 0, 0, 0, 1, 0]
    points, cells = g.Pad(points, one_more), g.Pad(cells, one_more, -1)
    width, height, _ = cells_per_axis(attributes["voxel_size"], attributes["coors_range"])
    z, y, x = (g.Gather(cells, axis, axis=2) for axis in range(3))
    groups = _group(g, g.Add(g.Mul(g.Add(g.Mul(z, height), y), width), x))
    occupied = g.ReduceSum(groups.is_first, [1], keepdims=0)
    used = g.Min(occupied, max_voxels)

    frames = g.extents(points, 0)
    size = g.Mul(frames, max_voxels)
    fits = g.And(g.Less(groups.ranks, max_points), g.Less(groups.numbers, max_voxels))
    stays = g.And(groups.is_inside, fits)
    rows = g.Add(groups.numbers, g.Unsqueeze(g.CumSum(used, 0, exclusive=1), [1]))

    def sum_by(targets: ir.Value, chosen: ir.Value, values: ir.Value, length: ir.Value) -> ir.Value:
        """Sums [B, N, C] into `length` rows. Points that are not chosen go to an extra row."""
        targets = g.Unsqueeze(g.Where(chosen, targets, length), [2])
        values = g.GatherND(values, g.Unsqueeze(groups.order, [2]), batch_dims=1)
        zero = g.CastLike(0, values)
        zeros = g.Expand(zero, g.Concat(g.Add(length, 1), g.extents(values, 2), axis=0))
        targets, values = (
            g.Flatten(x, axis=2) for x in (g.Expand(targets, g.Shape(values)), values)
        )
        return g.Slice(g.ScatterElements(zeros, targets, values, reduction="add"), [0], length)

    ones = g.Expand(1, g.Concat(g.Shape(rows), [1], axis=0))
    frame = g.Mul(ones, g.Unsqueeze(g.positions(points, 0), [1, 2]))
    sites = g.Add(g.Concat(frame, cells, axis=2), 1)
    indices = g.Sub(sum_by(rows, g.And(stays, g.Equal(groups.ranks, 0)), sites, size), 1)
    num_points = sum_by(rows, stays, ones, size)
    if attributes["mean"]:
        voxels = g.Div(sum_by(rows, stays, points, size), g.Cast(g.Max(num_points, 1), to=FLOAT))
    else:
        places = g.Add(g.Mul(rows, max_points), groups.ranks)
        voxels = sum_by(places, stays, points, g.Mul(size, max_points))
        voxels = g.reshaped(voxels, size, [max_points], g.extents(points, 2))

    count = g.ReduceSum(used)
    if not attributes["truncate"]:
        most = g.ReduceMax(g.Pad(occupied, [0, 1]))
        count = g.Where(g.Greater(most, max_voxels), g.Neg(g.Mul(most, frames)), count)
    integers = (indices, g.Squeeze(num_points, [1]), count, occupied)
    return [g.narrowed(voxels, like=inputs[0]), *(g.Cast(each, to=INT32) for each in integers)]
