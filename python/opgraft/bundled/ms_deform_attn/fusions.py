"""Grows ms_deform_attn over its softmax, its location arithmetic and what else feeds it."""

import math

import onnx_ir as ir

from opgraft.base.mappings import Inexact, everywhere, take_for_speed
from opgraft.bundled.ms_deform_attn import ms_deform_attn, ms_deform_attn_fused
from opgraft.bundled.ms_deform_attn.level_values import Dependence, LevelValues
from opgraft.bundled.ms_deform_attn.locations import LocationMatcher, Locations
from opgraft.bundled.ms_deform_attn.projections import merged_projection, without_padding
from opgraft.bundled.ms_deform_attn.views import Views
from opgraft.graph.builder import Builder
from opgraft.graph.fusion import Fusion, FusionMatch
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import read_node
from opgraft.graph.patterns import feeds_only

_FUSED = take_for_speed("the locations and weights are no longer written and read again")


def _convert(node: ir.Node, graph: Builder, inference: Inference) -> FusionMatch | None:
    points = list(read_node(ms_deform_attn, node).values["points"])
    value, shapes, starts, locations, weights = filter(None, node.inputs)
    views = Views(inference, inference[value].dtype)
    softmax, total = views.origin(weights, "Softmax"), views.in_shape_origin(locations, "Add")
    values = LevelValues(shapes, inference)
    if softmax is None or total is None or values.dependence(locations) is Dependence.NONE:
        return None
    axes = views.dims(locations)[2:]
    if len(axes) != (3 if points else 4) or not all(isinstance(x, int) and x > 0 for x in axes):
        raise Inexact("its numbers of heads, levels and points are not fixed")
    _require_softmax_over(math.prod(axes[1:-1]), softmax, views, graph.opset)
    counts = points or [axes[2]] * axes[1]
    found = LocationMatcher(views, values, shapes, axes, counts).match(total)

    outer, columns = views.dims(found.offsets)[:2], math.prod(axes[:-1])
    if any(x == 1 and y != 1 for x, y in zip(outer, views.dims(locations), strict=False)):
        raise Inexact("its offsets are shared between images or queries")
    offsets, logits = _projections(graph, views, found.offsets, softmax, weights, columns)
    if offsets is None or logits is None:
        raise Inexact("its offsets or logits have another type than its values")
    # A projection that has other users would be computed twice.
    is_private = feeds_only(offsets, node) and feeds_only(logits, node)
    merged = merged_projection(graph, views, values, offsets, logits) if is_private else None
    projections = [offsets, logits] if merged is None else [merged, None]
    value, mask = without_padding(graph, views, values, value, inference[shapes].dtype)
    inputs = [value, shapes, starts, _references(graph, views, found), *projections, mask]
    attributes = {"points": points, "offset_scale": found.offset_scale}
    return FusionMatch(graph.call(ms_deform_attn_fused, inputs, **attributes), everywhere(_FUSED))


def _require_softmax_over(points: int, softmax: ir.Node, views: Views, opset: int) -> None:
    """Views keep the elements' order, so it is enough that it covers `points` adjacent ones."""
    dims = views.dims(softmax.inputs[0])
    covered = dims[softmax.attributes.get_int("axis", -1 if opset >= 13 else 1) :]
    is_fixed = bool(covered) and all(isinstance(extent, int) for extent in covered)
    # Before opset 13, a Softmax also covers the axes after `axis`.
    if not is_fixed or math.prod(covered) != points or (opset >= 13 and covered[0] != points):
        raise Inexact("its softmax is not over all the points of one head")


def _projections(
    graph: Builder,
    views: Views,
    shifts: ir.Value,
    softmax: ir.Node,
    weights: ir.Value,
    columns: int,
) -> tuple[ir.Value | None, ir.Value | None]:
    """Returns the offsets and the logits as [N, Q, ...], where they have the values' type."""
    [source] = filter(None, softmax.inputs)
    outer = views.dims(shifts)[:2]
    if (offsets := views.rows(graph, shifts, outer, [2 * columns])) is None:
        return None, None
    if logits := views.rows(graph, source, outer, [columns]):
        return offsets, logits
    if logits := views.rows(graph, source, views.dims(weights)[:2], [columns]):
        # Nothing shows that the offsets have as many rows. The locations may have broadcast them.
        return graph.Expand(offsets, graph.Concat(_outer(graph, logits), [1], axis=0)), logits
    typed = [x for x in views.chain(source) if views.inference[x].dtype == views.dtype]
    shape = graph.Concat(_outer(graph, offsets), [columns], axis=0)
    keeps_zeros = {"allowzero": 1} if graph.opset >= 14 else {}
    return offsets, graph.Reshape(typed[-1], shape, **keeps_zeros) if typed else None


def _outer(graph: Builder, rows: ir.Value) -> ir.Value:
    return graph.Gather(graph.Shape(rows), [0, 1])


def _references(graph: Builder, views: Views, found: Locations) -> ir.Value:
    """Returns [N, Q, L, 2 or 4], where any of the first three extents may be 1."""
    if found.sizes is None:
        return _by_level(graph, views, found.centres, found.centres, 2)
    first, second = (_half_of_boxes(views, *x) for x in ((found.centres, 0), (found.sizes, 2)))
    is_alike = views.dims(found.centres)[2:] == views.dims(found.sizes)[2:]
    if first and second and is_alike and views.chain(first)[-1] is views.chain(second)[-1]:
        return _by_level(graph, views, first, found.centres, 4)
    centres, sizes = (
        graph.widened(_by_level(graph, views, x, x, 2)) for x in (found.centres, found.sizes)
    )
    both = graph.Shape(graph.Add(centres, sizes))
    return graph.Concat(graph.Expand(centres, both), graph.Expand(sizes, both), axis=3)


def _half_of_boxes(views: Views, pairs: ir.Value, start: int) -> ir.Value | None:
    """Returns `boxes`, if the pairs are a view of `boxes[..., start : start + 2]`."""
    if (node := views.origin(pairs, "Slice")) is None:
        return None
    dims = views.dims(boxes := node.inputs[0])
    is_half = dims[-1:] == [4] and views.slices(node) == {len(dims) - 1: range(start, start + 2)}
    return boxes if is_half and dims[:2] == views.dims(pairs)[:2] else None


def _by_level(
    graph: Builder, views: Views, value: ir.Value, like: ir.Value, width: int
) -> ir.Value:
    """Returns the earliest view of `value` that has the queries of `like`, as [N, Q, L, width]."""
    dims = views.dims(like)
    inner = [math.prod(dims[2:-1]), width]
    for dtype in (ir.DataType.FLOAT, views.dtype):
        for each in reversed(views.chain(value)):
            if views.inference[each].dtype == dtype and views.dims(each)[:2] == dims[:2]:
                return (
                    each if views.dims(each)[2:] == inner else graph.Reshape(each, [0, 0, *inner])
                )
    return graph.widened(graph.Reshape(value, [0, 0, *inner]))


FUSIONS = {"ms_deform_attn_fused": [Fusion(ms_deform_attn, _convert)]}
