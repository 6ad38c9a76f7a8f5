"""opgraft::interpolate in standard ONNX: a Resize where that gives PyTorch's result, else Gathers.

Resize falls short in four ways. Its scales are float32, which can change the output's size. It
rounds to different nearest pixels. It has no area mode. And TensorRT's parser rejects antialiasing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.bundled.interpolate import SMALL_IMAGE
from opgraft.graph.builder import DOUBLE, FLOAT, INT64, Builder


def interpolate(
    g: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
) -> ir.Value:
    x, sizes = inputs
    return g.narrowed(Lowering(g, g.widened(x), sizes, g.rank(x), attributes).build(), like=x)


class Lowering:
    def __init__(
        self,
        graph: Builder,
        x: ir.Value,
        sizes: ir.Value | None,
        rank: int | None,
        attributes: Mapping[str, Any],
    ) -> None:
        graph.require_opset(13)
        self.graph, self.x, self.attributes = graph, x, attributes
        self.mode = attributes["mode"].removeprefix("bi").removeprefix("tri")
        self.is_pytorchs = attributes["coordinate_transformation_mode"] == "pytorch"
        size, factors = attributes["size"], attributes["scale_factor"]
        self.axes = len(size or factors) or (rank or 2) - 2
        if not self.axes:
            raise Error("its standard form needs the rank of x")
        self._sizes = graph.constant(list(size)) if size else sizes
        # `self.factors` holds the factors only if they set the sampling positions, not just the
        # size.
        heeds_factors = not (attributes["recompute_scale_factor"] or self.mode == "area")
        self.factors = list(factors) if heeds_factors else []

    def build(self) -> ir.Value:
        if not self.is_pytorchs:
            return self._as_onnx()
        is_plain = not self.attributes["antialias"] and (
            self.mode == "linear" or (self.mode == "cubic" and self.axes == 2)
        )
        if is_plain and self.attributes["align_corners"]:
            return self._resize([], self.mode, "align_corners")
        if is_plain and all(map(survives_resize, self.factors)):
            return self._resize(self.factors, self.mode, "half_pixel")
        if self.factors and all(math.frexp(factor)[0] == 0.5 for factor in self.factors):
            if self.mode == "nearest":
                return self._resize(self.factors, "nearest", "asymmetric", nearest_mode="floor")
            if self.mode == "nearest-exact":
                return self._resize(
                    self.factors, "nearest", "half_pixel", nearest_mode="round_prefer_ceil"
                )
        return self._gathers()

    def _as_onnx(self) -> ir.Value:
        attributes = self.attributes
        coordinates = attributes["coordinate_transformation_mode"]
        is_symmetric = coordinates == "half_pixel_symmetric"
        runtimes_lack = (
            is_symmetric or attributes["antialias"] or (self.mode == "cubic" and self.axes != 2)
        )
        fits = all(float(np.float32(factor)) == factor for factor in self.factors)
        # ONNX Runtime ignores a factor that leaves a short axis at its length.
        may_be_ignored = any(1 < factor < 1.5 for factor in self.factors)
        if self.mode != "nearest" and (runtimes_lack or may_be_ignored or not fits):
            return self._gathers()
        if not fits:
            raise Error(f"Resize takes float32 scales, which cannot hold {self.factors}")
        if is_symmetric:
            self.graph.require_opset(19)
        names = ("nearest_mode", "cubic_coeff_a", "exclude_outside")
        rest = {name: attributes[name] for name in names}
        return self._resize(self.factors, self.mode, coordinates, **rest)

    def _resize(self, factors: list[float], mode: str, coordinates: str, **rest: Any) -> ir.Value:
        graph = self.graph
        rest |= {"mode": mode, "coordinate_transformation_mode": coordinates}
        if factors:
            return graph.Resize(self.x, None, [1.0, 1.0, *factors], **rest)
        shape = graph.Shape(self.x)
        sizes = graph.Concat(graph.Gather(shape, [0, 1]), self._output_sizes(shape), axis=0)
        return graph.Resize(self.x, None, None, sizes, **rest)

    def _output_sizes(self, shape: ir.Value) -> ir.Value:
        if self._sizes is not None:
            return self._sizes
        graph, factors = self.graph, self.attributes["scale_factor"]
        lengths = graph.Gather(shape, list(range(2, 2 + self.axes)))
        numerators, denominators = zip(
            *(factor.as_integer_ratio() for factor in factors), strict=True
        )
        # TensorRT has no double, so integer arithmetic is used where it is exact.
        if max(denominators) <= 1 << 32 and max(numerators) <= 1 << 24:
            return graph.Div(graph.Mul(lengths, list(numerators)), list(denominators))
        return graph.Cast(graph.Mul(graph.Cast(lengths, to=DOUBLE), np.array(factors)), to=INT64)

    def _gathers(self) -> ir.Value:
        graph, y = self.graph, self.x
        shape = graph.Shape(y)
        sizes = self._output_sizes(shape)
        for axis in range(self.axes):
            length, out = graph.Gather(shape, axis + 2), graph.Gather(sizes, axis)
            if self.mode.startswith("nearest"):
                y = graph.Gather(y, self._nearest(axis, length, out, sizes), axis=axis + 2)
                continue
            # Both are [out, taps].
            inputs, weights = (
                self._box(length, out) if self.mode == "area" else self._filter(axis, length, out)
            )
            weights = graph.Div(weights, graph.ReduceSum(weights, [1]))
            if later_axes := list(range(2, 1 + self.axes - axis)):
                weights = graph.Unsqueeze(weights, later_axes)
            terms = graph.Mul(graph.Gather(y, inputs, axis=axis + 2), weights)
            y = graph.ReduceSum(terms, [axis + 3], keepdims=False)
        return y

    def _step(
        self, axis: int, length: ir.Value, out: ir.Value, ignores_factor: ir.Value | None
    ) -> ir.Value:
        graph = self.graph
        if self.factors and ignores_factor is None:
            return graph.constant(1 / self.factors[axis])
        ratio = graph.Div(self._real(length), self._real(out))
        return graph.Where(ignores_factor, ratio, 1 / self.factors[axis]) if self.factors else ratio

    def _nearest(self, axis: int, length: ir.Value, out: ir.Value, sizes: ir.Value) -> ir.Value:
        graph, ignores_factor = self.graph, None
        if self.factors and self.mode == "nearest" and self.axes == 2:
            is_whole = graph.Or(graph.Equal(out, length), graph.Equal(out, graph.Mul(length, 2)))
            is_small = graph.LessOrEqual(graph.ReduceSum(sizes, keepdims=False), SMALL_IMAGE)
            ignores_factor = graph.And(is_whole, is_small)
        outputs = self._real(graph.Range(0, out, 1))
        if self.mode == "nearest-exact":
            outputs = graph.Add(outputs, 0.5)
        positions = graph.Mul(outputs, self._step(axis, length, out, ignores_factor))
        return graph.Min(graph.Cast(positions, to=INT64), graph.Sub(length, 1))

    def _box(self, length: ir.Value, out: ir.Value) -> tuple[ir.Value, ir.Value]:
        graph = self.graph
        starts = graph.Mul(graph.Unsqueeze(graph.Range(0, out, 1), [1]), length)
        last = graph.Div(graph.Add(starts, graph.Sub(length, 1)), out)
        taps = graph.Range(0, graph.Add(graph.Div(length, graph.Max(out, 1)), 2), 1)
        inputs = graph.Add(graph.Div(starts, out), taps)
        return graph.Min(inputs, last), self._real(graph.LessOrEqual(inputs, last))

    def _pytorch_positions(
        self, axis: int, length: ir.Value, out: ir.Value, outputs: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Returns each output's position in the input, and its width in input pixels."""
        graph, antialias = self.graph, self.attributes["antialias"]
        if self.attributes["align_corners"]:
            step = self._corner_step(length, out)
            return self._centres(outputs, step) if antialias else graph.Mul(outputs, step), step
        may_ignore_factor = antialias or self.mode == "linear"
        step = self._step(
            axis, length, out, graph.Equal(length, out) if may_ignore_factor else None
        )
        return self._centres(outputs, step), step

    def _onnx_positions(
        self, axis: int, length: ir.Value, out: ir.Value, outputs: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        graph, coordinates = self.graph, self.attributes["coordinate_transformation_mode"]
        step = self._step(axis, length, out, None)
        if coordinates == "align_corners":
            return graph.Mul(outputs, self._corner_step(length, out)), step
        if coordinates == "asymmetric":
            return graph.Mul(outputs, step), step
        positions = self._centres(outputs, step)
        if coordinates == "pytorch_half_pixel":
            return graph.Where(graph.Greater(out, 1), positions, 0.0), step
        if coordinates == "half_pixel_symmetric":
            left_over = graph.Sub(self._real(length), graph.Mul(self._real(out), step))
            return graph.Add(positions, graph.Mul(left_over, 0.5)), step
        return positions, step

    def _centres(self, outputs: ir.Value, step: ir.Value) -> ir.Value:
        return self.graph.Sub(self.graph.Mul(self.graph.Add(outputs, 0.5), step), 0.5)

    def _corner_step(self, length: ir.Value, out: ir.Value) -> ir.Value:
        graph = self.graph
        last, gaps = self._real(graph.Sub(length, 1)), self._real(graph.Sub(out, 1))
        return graph.Where(graph.Greater(gaps, 0.0), graph.Div(last, gaps), 0.0)

    def _filter(self, axis: int, length: ir.Value, out: ir.Value) -> tuple[ir.Value, ir.Value]:
        graph, antialias = self.graph, self.attributes["antialias"]
        last = self._real(graph.Sub(length, 1))
        outputs = graph.Unsqueeze(self._real(graph.Range(0, out, 1)), [1])
        place = self._pytorch_positions if self.is_pytorchs else self._onnx_positions
        positions, step = place(axis, length, out, outputs)
        stretch = graph.Max(step, 1.0) if antialias else graph.constant(1.0)
        reach = graph.Ceil(graph.Mul(stretch, 2.0 if self.mode == "cubic" else 1.0))
        taps = graph.Range(graph.Sub(1.0, reach), graph.Add(reach, 1.0), 1.0)
        inputs = graph.Add(graph.Floor(positions), taps)
        weights = self._weights(graph.Div(graph.Abs(graph.Sub(inputs, positions)), stretch))
        inside = graph.Clip(inputs, 0.0, last)
        if antialias if self.is_pytorchs else self.attributes["exclude_outside"]:
            weights = graph.Where(graph.Equal(inputs, inside), weights, 0.0)
        return graph.Cast(inside, to=INT64), weights

    def _weights(self, distances: ir.Value) -> ir.Value:
        graph = self.graph
        if self.mode == "linear":
            return graph.Relu(graph.Sub(1.0, distances))
        is_pillows = self.is_pytorchs and self.attributes["antialias"]
        a, t = -0.5 if is_pillows else self.attributes["cubic_coeff_a"], graph.Min(distances, 2.0)
        inner = graph.Add(graph.Mul(graph.Sub(graph.Mul(t, a + 2), a + 3), graph.Mul(t, t)), 1.0)
        rest = graph.Sub(2.0, t)
        outer = graph.Mul(graph.Mul(graph.Sub(t, 1.0), a), graph.Mul(rest, rest))
        return graph.Where(graph.Less(t, 1.0), inner, outer)

    def _real(self, value: ir.Value) -> ir.Value:
        return self.graph.Cast(value, to=FLOAT)


def survives_resize(factor: float) -> bool:
    """Whether Resize matches PyTorch for this scale factor.

    The factor must be exact in float32, and far enough from 1 that it cannot leave a size
    unchanged, a case in which runtimes differ.
    """
    return (factor * 16).is_integer() and not 1 < factor < 1.5
