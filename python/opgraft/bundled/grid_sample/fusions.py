"""Grows grid_sample into flow_warp or affine_grid_sample, if its grid is what they compute."""

import contextlib
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.mappings import Inexact, everywhere, take_for_speed
from opgraft.base.op import Op
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.grid_sample import affine_grid_sample, flow_warp, grid_sample
from opgraft.bundled.grid_sample.formulas import (
    Attributes,
    Probe,
    affine_attributes,
    warp_attributes,
)
from opgraft.bundled.grid_sample.probing import Dependence, Extents, Subgraph, possible_sources
from opgraft.graph.builder import Builder
from opgraft.graph.fusion import Fusion, FusionMatch
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import read_node
from opgraft.runtimes.node_runner import NodeRunner

_ADVICE = everywhere(take_for_speed("the grid is then neither written nor read"))
# The batch size and the first two other extents, where they are dynamic. Each of those two is large
# once and tiny once, to show up a limit at either end; at 1, most formulas divide by zero. Each is
# also a prime once, to show up a size that is rounded. Further extents are all different from these
# and from each other.
_TRIALS = ((2, 48, 32), (1, 16411, 2), (3, 2, 16417))
_MAX_ELEMENTS = 1 << 26
# Beside a flow this large the base grid vanishes, so even a small scale is measured precisely.
_FLOW_REACH = 2.0**50


# Maps axes of the source to the axes of x that have the same extents.
Ties = Mapping[int, int]


class _Candidate:
    """A value from which the grid of a node may be computed."""

    def __init__(self, node: ir.Node, subgraph: Subgraph, inference: Inference) -> None:
        self.x, self.grid = filter(None, node.inputs)
        self.subgraph = subgraph
        self.x_dims, self.dims = (inference[x].dims or [] for x in (self.x, subgraph.source))
        self.grid_dims = inference[self.grid].dims or [None] * len(self.x_dims)

    def fits(self, op: Op) -> bool:
        """A quick test, by the extents that are known."""
        axes = len(self.x_dims) - 2
        shapes: list[list[Any]]
        if op is affine_grid_sample:
            shapes = [[axes, axes + 1]]
        else:
            extents = ([1, 1], self.grid_dims[1:3]) if axes == 2 else ()
            shapes = [shape for each in extents for shape in ([None, *each], [*each, None])]
        return any(_may_equal(self.dims, [self.x_dims[0], *shape]) for shape in shapes)

    def _extents(self, trial: tuple[int, ...], ties: Ties) -> Extents:
        batch, *sizes = trial
        extents = Extents(itertools.chain(sizes, itertools.count(min(sizes) + 5, 5)))
        extents.values[self.x_dims[0]] = batch
        for axis, of_x in ties.items():
            known, other = sorted((self.x_dims[of_x], self.dims[axis]), key=_is_symbol)
            extents.values[other] = extents[known]
        return extents

    def broadcasts(self, axis: int, ties: Ties) -> bool:
        """Whether the model also runs if the source has the extent 1 on this axis and x has not."""
        own, of_x = self.dims[axis], self.x_dims[ties[axis]]
        if of_x in (own, 1) or not _may_equal([own], [1]):
            return False
        extents = self._extents(_TRIALS[0], {a: b for a, b in ties.items() if a != axis})
        extents.values[own] = 1
        source = np.zeros([extents[dim] for dim in self.dims], np.float32)
        with contextlib.suppress(Error):
            return (
                len(self.subgraph.run(self.grid, [source], extents)[0]) == extents[self.x_dims[0]]
            )
        return False

    def probe(self, trial: tuple[int, ...], ties: Ties) -> Probe:
        extents = self._extents(trial, ties)
        x_extents = [extents[dim] for dim in self.x_dims[2:]]
        shape = [extents[dim] for dim in self.dims]
        if not 0 < math.prod(shape) <= _MAX_ELEMENTS or 0 in x_extents:
            raise Inexact("it is empty, or too large to probe")
        reach = _FLOW_REACH if len(shape) == 4 else 1
        source = reach * (2 * np.random.default_rng(0).random(shape, np.float32) - 1)
        grids = self.subgraph.run(self.grid, [np.zeros_like(source), source], extents)
        rank = len(self.x_dims)
        if not grids[0].size or not _may_equal(
            grids[0].shape, [shape[0], *[None] * (rank - 2), rank - 2]
        ):
            raise Inexact("it is no grid for the source's images")
        return Probe(
            x_extents, source, grids[0], grids[1], not any(map(_is_symbol, extents.values))
        )


def _is_symbol(dim: Any) -> bool:
    return not isinstance(dim, int)


def _may_equal(a: Any, b: Any) -> bool:
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(_is_symbol(x) or _is_symbol(y) or x == y for x, y in pairs)


def _identified(
    candidate: _Candidate, op: Op, align_corners: bool
) -> tuple[Attributes, Ties] | None:
    """Returns the op's attributes, and the ties between extents that they rely on.

    Extents are first taken to be independent. If the subgraph does not run so, because it adds a
    grid of x's size to the flow, the flow's extents are tied to those of x.
    """
    identify = warp_attributes if op is flow_warp else affine_attributes
    layouts = [{0: 0, 2: 2, 3: 3}, {0: 0, 1: 2, 2: 3}] if op is flow_warp else []
    for ties in ({0: 0}, *layouts):
        if not all(_may_equal([candidate.dims[a]], [candidate.x_dims[b]]) for a, b in ties.items()):
            continue
        with contextlib.suppress(Error):
            first = candidate.probe(_TRIALS[0], ties)
            if (attributes := identify([first], align_corners)) is not None and not first.is_static:
                others = [candidate.probe(trial, ties) for trial in _TRIALS[1:]]
                attributes = identify([first, *others], align_corners)
            return None if attributes is None else (attributes, ties)
    return None


def _fitted(
    candidate: _Candidate, ties: Ties, graph: Builder, inference: Inference
) -> ir.Value | None:
    """Returns the source, broadcast and checked against x's extents as the subgraph did it."""
    source, rank = candidate.subgraph.source, len(candidate.dims)
    assert source is not None
    broadcast = [axis for axis in ties if candidate.broadcasts(axis, ties)]
    if not all(_is_symbol(candidate.dims[axis]) for axis in broadcast):
        return None  # The probes had only one pixel, or one image, to go by.
    wanted = {
        axis: graph.Gather(graph.Shape(candidate.x), [of_x]) if _is_symbol(extent) else extent
        for axis, of_x in ties.items()
        if (extent := candidate.x_dims[of_x]) != candidate.dims[axis]
        and (axis > 0 or axis in broadcast)  # The op checks the batch size itself.
    }
    if broadcast:
        shape = (wanted[axis] if axis in broadcast else 1 for axis in range(rank))
        parts = ([each] if isinstance(each, int) else each for each in shape)
        source = graph.Expand(source, graph.Concat(*parts, axis=0))
    for axis in filter(None, wanted):
        source = require_extent(graph, inference, source, axis, wanted[axis], rank)
    return source


def _fuse(op: Op, node: ir.Node, graph: Builder, inference: Inference) -> FusionMatch | None:
    x, grid = node.inputs
    if grid is None or inference[x].rank not in (4, 5):
        return None
    runner = NodeRunner(inference.model, as_reference=True)
    # The runtime folds a constant grid. Only a window gains then, by joining a correlation_lookup.
    is_constant = Subgraph(None, inference, runner).dependence(grid) == Dependence.FIXED
    if is_constant and (op is not flow_warp or (inference[x].dims or [])[1] != 1):
        return None
    sampling = read_node(grid_sample, node).values
    for source in possible_sources(grid):
        if (dtype := inference[source].dtype) and not dtype.is_floating_point():
            continue  # The probes are floats, so they would miss an integer's wrapping around.
        candidate = _Candidate(node, subgraph := Subgraph(source, inference, runner), inference)
        if not candidate.fits(op) or subgraph.dependence(grid) != Dependence.AFFINE:
            continue
        if (found := _identified(candidate, op, sampling["align_corners"])) is None:
            continue
        attributes, ties = found
        if is_constant and "radius" not in attributes:
            continue
        if sampling["mode"] == "nearest":
            raise Inexact("in mode nearest, other roundings would move the points that are ties")
        if (given := _fitted(candidate, ties, graph, inference)) is None:
            continue
        if dtype not in (ir.DataType.FLOAT, inference[x].dtype):
            given = graph.widened(given)
        return FusionMatch(graph.call(op, [x, given], **sampling, **attributes), _ADVICE)
    return None


FUSIONS = {
    op.name.name: [Fusion(grid_sample, functools.partial(_fuse, op))]
    for op in (flow_warp, affine_grid_sample)
}
