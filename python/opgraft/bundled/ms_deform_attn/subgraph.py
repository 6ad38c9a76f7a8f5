"""Finds the subgraph, with a GridSample for each level, that deformable attention exports to."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import NodeMatch, everywhere, take_for_speed
from opgraft.bundled.ms_deform_attn import ms_deform_attn
from opgraft.bundled.ms_deform_attn.equivalence import (
    DATA_MOVEMENT_NODES,
    Shapes,
    is_equivalent,
    near_miss,
)
from opgraft.graph.builder import Builder
from opgraft.graph.edits import discard
from opgraft.graph.inference import Inference
from opgraft.graph.patterns import constant_array

ONE_KERNEL = take_for_speed("one kernel replaces the sampling of each level and its large results")

_MAX_CHAIN_LENGTH = 12
_PROBED_EXTENTS = ((2, 3), (3, 4))  # Images and queries, where the model leaves them dynamic.


def _sources(value: ir.Value | None) -> Iterator[ir.Value]:
    """Yields the value, and then each earlier value that it was reshaped, cast or sliced from."""
    for _ in range(_MAX_CHAIN_LENGTH):
        if value is None:
            return
        yield value
        producer = value.producer()
        value = producer.inputs[0] if producer and producer.op_type in DATA_MOVEMENT_NODES else None


def _origin(value: ir.Value | None, op_type: str) -> ir.Node | None:
    chain = list(_sources(value))
    producer = chain[-1].producer() if chain else None
    return producer if producer and producer.op_type == op_type else None


def _samplers(value: ir.Value | None) -> list[ir.Node]:
    joined = _origin(value, "Concat")
    found = [_origin(each, "GridSample") for each in (joined.inputs if joined else [value])]
    return list(filter(None, found)) if all(found) else []


def per_level_subgraph(node: ir.Node, graph: Builder, inference: Inference) -> NodeMatch | None:
    """Matches the exported subgraph by following its data flow, then confirms it numerically."""
    if list(node.attributes.get_ints("perm") or ()) != [0, 2, 1]:
        return None
    total = _origin(node.inputs[0], "ReduceSum")
    product = total and _origin(total.inputs[0], "Mul")
    for sampled, weights in itertools.permutations(product.inputs if product else (), 2):
        if samplers := _samplers(sampled):
            shifted = _origin(samplers[0].inputs[1], "Sub")
            if doubled := shifted and _origin(shifted.inputs[0], "Mul"):
                locations = max(doubled.inputs, key=lambda each: inference[each].rank or 0)
                return _replace(node, graph, inference, samplers, locations, weights)
            if match := _replace_folded(node, graph, inference, samplers, weights):
                return match
    return None


def _replace_folded(
    node: ir.Node,
    graph: Builder,
    inference: Inference,
    samplers: Sequence[ir.Node],
    scaled_by: ir.Value | None,
) -> NodeMatch | None:
    """The queries of a first decoder layer are learned, so its grids and weights may be folded."""
    grids = [x for each in samplers if (x := constant_array(each.inputs[1], inference)) is not None]
    shares, result = constant_array(scaled_by, inference), inference[node.outputs[0]]
    maps = [inference[each.inputs[0]].dims or [] for each in samplers]
    extents = [*(result.dims or ()), *(extent for each in maps for extent in each)]
    is_fixed = result.rank == 3 and all(isinstance(n, int) and n > 0 for n in extents)
    if shares is None or len(grids) != len(maps) or not is_fixed or {*map(len, maps)} != {4}:
        return None
    (images, queries, channels), depth = extents[:3], maps[0][1]
    heads, points = channels // depth, [each.shape[2] for each in grids]
    fits = all(each.shape[:2] == (images * heads, queries) for each in grids)
    if not fits or shares.size != images * heads * queries * sum(points):
        return None

    def by_query(array: np.ndarray, *inner: int) -> np.ndarray:
        return (
            array.astype(np.float32)
            .reshape(images, heads, queries, -1, *inner)
            .swapaxes(1, 2)
            .copy()
        )

    sampling = [(by_query(np.concatenate(grids, 2), 2) + 1) / 2, by_query(shares)]
    if len(set(points)) == 1:
        sampling = [x.reshape(*x.shape[:3], len(points), -1, *x.shape[4:]) for x in sampling]
        points = []
    levels = np.array([each[2:] for each in maps], np.int64)
    value_shape = [images, int(levels.prod(1).sum()), heads, depth]
    for value, shape in _value_candidates(samplers[0], inference, value_shape):
        rest = list(map(graph.constant, sampling))
        y = _call(graph, value, value_shape, levels, rest, points)
        if match := _confirmed(node, graph, inference, y, [{value: shape}]):
            return match
    raise near_miss("its results differ")


def _replace(
    node: ir.Node,
    graph: Builder,
    inference: Inference,
    samplers: Sequence[ir.Node],
    locations: ir.Value | None,
    scaled_by: ir.Value | None,
) -> NodeMatch:
    maps, grids = ([inference[each.inputs[i]].dims or [] for each in samplers] for i in (0, 1))
    dims = inference[locations].dims or []
    fixed = [extent for each in maps for extent in each[1:]] + dims[2:]
    if not all(isinstance(extent, int) for extent in fixed) or not all([*maps, *grids]):
        raise near_miss("its levels have no fixed sizes")
    if locations is None or len(dims) not in (5, 6):
        raise near_miss("its locations have other axes")
    levels = np.array([each[2:] for each in maps], np.int64)
    points = [each[2] for each in grids] if len(dims) == 5 else []
    outer, other = (
        [x if isinstance(x, int) else n for x, n in zip(dims, each, strict=False)]
        for each in _PROBED_EXTENTS
    )
    value_shape = [outer[0], int(levels.prod(1).sum()), dims[2], maps[0][1]]
    shapes = [[*outer, *dims[2:]], [*outer, *dims[2:-1]]]

    # An optimiser may have merged the Reshape to [N, Q, M, L, P] with the one after it.
    merged_points = [*shapes[1][:3], int(np.prod(shapes[1][3:]))]
    shares = _shaped(scaled_by, inference, shapes[1]) or _shaped(
        scaled_by, inference, merged_points
    )
    values = _value_candidates(samplers[0], inference, value_shape)
    for (value, shape), (weights, weights_shape) in itertools.product(values, shares):
        dtypes = {inference[each].dtype for each in (value, locations, weights)}
        rest = [x if len(dtypes) == 1 else graph.widened(x) for x in (locations, weights)]
        if weights_shape != shapes[1]:
            rest[1] = graph.Reshape(rest[1], [0, 0, *shapes[1][2:]])
        y = _call(graph, value, value_shape, levels, rest, points)
        inputs = {value: shape, locations: shapes[0], weights: weights_shape}
        again = {x: [*other, *each[2:]] for x, each in inputs.items()}
        again[value] = [other[0], *shape[1:]]
        sizes = [inputs] if other == outer else [inputs, again]
        if match := _confirmed(node, graph, inference, y, sizes):
            return match
    raise near_miss("its results differ")


def _call(
    graph: Builder,
    value: ir.Value,
    value_shape: Sequence[int],
    levels: np.ndarray,
    sampling: Sequence[ir.Value],
    points: Sequence[int],
) -> ir.Value:
    # The levels' sizes become constants, and the op accepts a value of any length. Like the
    # subgraph, this Reshape fails if the value has another number of pixels than they do.
    heads, sizes = graph.Reshape(value, [0, *value_shape[1:]]), levels.prod(1)
    tables = map(graph.constant, (levels, sizes.cumsum() - sizes))
    return graph.call(ms_deform_attn, [heads, *tables, *sampling], points=points)[0]


def _confirmed(
    node: ir.Node, graph: Builder, inference: Inference, y: ir.Value, sizes: Sequence[Shapes]
) -> NodeMatch | None:
    """Compares `y` with the node's output. The first of the inputs in `sizes` is the value."""
    if is_equivalent(y, node.outputs[0], inference, sizes):
        if (dtype := inference[node.outputs[0]].dtype) != inference[next(iter(sizes[0]))].dtype:
            y = graph.Cast(y, to=int(dtype or ir.DataType.FLOAT))
        return NodeMatch([y], everywhere(ONE_KERNEL))
    discard(graph.nodes)
    graph.nodes.clear()
    return None


def _value_candidates(
    sampler: ir.Node, inference: Inference, shape: Sequence[int]
) -> list[tuple[ir.Value, Any]]:
    return _shaped(sampler.inputs[0], inference, shape, [*shape[:2], shape[2] * shape[3]])


def _shaped(
    value: ir.Value | None, inference: Inference, *wanted: Sequence[int]
) -> list[tuple[ir.Value, Any]]:
    """Returns the value's sources that may have one of the wanted shapes, each with that shape."""
    return [(x, y) for x in _sources(value) for y in wanted if _may_be(inference[x].dims, y)]


def _may_be(dims: Sequence[Any] | None, shape: Sequence[int]) -> bool:
    if dims is None or len(dims) != len(shape):
        return False
    return all(
        isinstance(dim, str) or dim == extent for dim, extent in zip(dims, shape, strict=True)
    )
