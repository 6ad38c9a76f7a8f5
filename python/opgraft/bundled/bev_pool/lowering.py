"""BEV pooling in standard ONNX. Like the reference, it uses `ranks_bev`, not the intervals."""

from collections.abc import Sequence

import onnx_ir as ir

from opgraft.graph.builder import INT64, Builder


def bev_pool(g: Builder, inputs: Sequence[ir.Value | None], attributes: object = None) -> ir.Value:
    g.require_opset(16)
    depth, features = map(g.widened, inputs[:2])
    at, row, cell, grid = (g.Cast(inputs[index], to=INT64) for index in (2, 3, 4, 7))
    rows = g.Flatten(features, axis=-1)
    terms = g.Mul(g.Gather(g.Reshape(depth, [-1, 1]), at), g.Gather(rows, row))
    channels = g.Gather(g.Shape(rows), [1])
    zeros = g.Expand(0.0, g.Concat(g.ReduceProd(grid), channels, axis=0))
    cells = g.Expand(g.Unsqueeze(cell, [1]), g.Shape(terms))
    sums = g.ScatterElements(zeros, cells, terms, reduction="add")
    return g.narrowed(g.reshaped(sums, grid, channels), like=inputs[1])
