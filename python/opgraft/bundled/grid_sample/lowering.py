"""opgraft::grid_sample in standard ONNX."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.builder import FLOAT, Builder


def grid_sample(
    graph: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> ir.Value:
    rank = graph.rank(*inputs)
    graph.require_opset(20 if rank == 5 else 16)
    x, grid = map(graph.widened, inputs)
    padding = {name: attributes[name] for name in ("padding_mode", "align_corners")}
    if attributes["mode"] == "nearest":
        if padding["padding_mode"] == "reflection" and not padding["align_corners"]:
            # GridSample would round before it reflects, and so break ties differently.
            grid, padding["padding_mode"] = _reflected(graph, grid), "border"
        y = graph.GridSample(x, grid, mode="nearest", **padding)
    elif attributes["mode"] == "bilinear":
        # The mode is left at its default: some TensorRT parsers read "linear" as nearest.
        y = graph.GridSample(x, grid, **padding)
    elif rank is None:
        raise Error("bicubic sampling needs the rank of its input")
    else:
        y = _cubic(graph, x, grid, rank - 2, padding)
    return graph.narrowed(y, like=inputs[0])


def _reflected(graph: Builder, grid: ir.Value) -> ir.Value:
    """Mirrors coordinates into [-1, 1]. Those that are inside already stay exactly as they are."""
    periods = graph.Floor(graph.Mul(graph.Add(grid, 1.0), 0.25))
    wrapped = graph.Sub(grid, graph.Mul(periods, 4.0))  # From -1 to 3.
    return graph.Min(wrapped, graph.Sub(2.0, wrapped))


def _cubic(
    graph: Builder, x: ir.Value, grid: ir.Value, axes: int, padding: Mapping[str, Any]
) -> ir.Value:
    """Builds cubic sampling as a weighted sum of nearest samples.

    GridSample's own cubic mode is not portable: some TensorRT parsers read it as nearest, and
    ONNX Runtime lacks it in 5-D.
    """
    extents = graph.Cast(graph.Gather(graph.Shape(x), list(range(axes + 1, 1, -1))), to=FLOAT)
    centre = graph.Mul(graph.Sub(extents, 1.0), 0.5)
    reach = centre if padding["align_corners"] else graph.Mul(extents, 0.5)
    position = graph.Add(graph.Mul(grid, reach), centre)
    corner = graph.Floor(position)
    t = graph.Sub(position, corner)

    def polynomial(distance: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        value = graph.constant(coefficients[0])
        for coefficient in coefficients[1:]:
            value = graph.Add(graph.Mul(value, distance), coefficient)
        return value

    near, far = (1.25, -2.25, 0.0, 1.0), (-0.75, 3.75, -6.0, 3.0)
    taps = [
        (graph.Add(t, 1.0), far),
        (t, near),
        (graph.Sub(1.0, t), near),
        (graph.Sub(2.0, t), far),
    ]
    weights = [
        [graph.Unsqueeze(graph.Gather(weight, axis, axis=-1), [1]) for axis in range(axes)]
        for weight in itertools.starmap(polynomial, taps)
    ]
    # Taps lie on pixel centres, where only reflection depends on the alignment.
    aligned = padding["align_corners"] and padding["padding_mode"] == "reflection"
    unit = graph.Max(centre, 0.5) if aligned else graph.Mul(extents, 0.5)
    first = graph.Sub(corner, centre)

    def term(tap: tuple[int, ...]) -> ir.Value:
        where = graph.Div(graph.Add(first, [index - 1.0 for index in tap]), unit)
        sample = graph.GridSample(x, where, mode="nearest", **{**padding, "align_corners": aligned})
        factors = [weights[index][axis] for axis, index in enumerate(tap)]
        return graph.Mul(functools.reduce(graph.Mul, factors), sample)

    return functools.reduce(graph.Add, map(term, itertools.product(range(4), repeat=axes)))
