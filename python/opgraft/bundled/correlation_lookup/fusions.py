"""Joins the flow_warp nodes of a pyramid's levels, and the Concat and Transpose after them."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from opgraft.base.mappings import everywhere, take_for_speed
from opgraft.bundled.correlation_lookup import correlation_lookup
from opgraft.bundled.grid_sample import flow_warp
from opgraft.graph.builder import Builder
from opgraft.graph.fusion import Fusion, FusionMatch
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import is_custom, name_of, read_node
from opgraft.graph.patterns import only_consumer, producer

_ADVICE = everywhere(take_for_speed("the levels' windows are then neither copied nor transposed"))
# The normalization and align_corners with which a position is in pixels.
_IN_PIXELS = (("corners", True), ("edges", False))
_MAX_LEVELS, _MAX_RADIUS = 8, 64


def _convert(node: ir.Node, graph: Builder, inference: Inference) -> FusionMatch | None:
    """`node` is the first level. Each level is reshaped to [N, H, W, window]."""
    by_pixel = only_consumer(node.outputs[0], "Reshape")
    joined = by_pixel and only_consumer(by_pixel.outputs[0], "Concat")
    last = joined and only_consumer(joined.outputs[0], "Transpose")
    if not (by_pixel and joined and last) or joined.inputs[0] is not by_pixel.outputs[0]:
        return None
    if list(last.attributes.get_ints("perm") or ()) != [0, 3, 1, 2]:
        return None
    if joined.attributes.get_int("axis") not in (-1, 3) or len(joined.inputs) > _MAX_LEVELS:
        return None

    centres, first = node.inputs[1], read_node(flow_warp, node).values
    shared = {name: first[name] for name in ("radius", "align_corners")}
    outer = (inference[by_pixel.outputs[0]].dims or [])[:3]
    volumes = [
        _volume(each, level, centres, shared, inference) for level, each in enumerate(joined.inputs)
    ]
    if not 0 < shared["radius"] <= _MAX_RADIUS or not all(volumes):
        return None
    # The Concat makes sure that the other levels have these outer extents too.
    positions = _positions(centres, outer, graph, inference)
    if positions is None or len({inference[each].dtype for each in volumes}) > 1:
        return None
    outputs = graph.call(correlation_lookup, [positions, *volumes], **shared)
    return FusionMatch(outputs, _ADVICE, last)


def _volume(
    part: ir.Value | None,
    level: int,
    centres: ir.Value | None,
    shared: Mapping[str, Any],
    inference: Inference,
) -> ir.Value | None:
    """Returns the volume, if this part of the Concat holds that level's windows."""
    reshape = producer(part, "Reshape")
    warp = reshape and reshape.inputs[0] and reshape.inputs[0].producer()
    if not warp or not is_custom(warp) or name_of(warp) != flow_warp.name:
        return None
    volume, flow = warp.inputs
    dims, settings = inference[volume].dims or [], read_node(flow_warp, warp).values
    fits = len(dims) == 4 and dims[1] == 1
    return volume if fits and flow is centres and _is_lookup(settings, level, shared) else None


def _is_lookup(settings: Mapping[str, Any], level: int, shared: Mapping[str, Any]) -> bool:
    wanted = {"mode": "bilinear", "padding_mode": "zeros", "flow_channel": 0}
    wanted |= {"flow_scale": 0.5**level, **shared}
    in_pixels = (settings["normalization"], settings["align_corners"]) in _IN_PIXELS
    return in_pixels and all(settings[name] == value for name, value in wanted.items())


def _positions(
    centres: ir.Value | None, outer: list[Any], graph: Builder, inference: Inference
) -> ir.Value | None:
    """Returns the centres as [N, H, W, 2], if those are sure to be the `outer` extents."""
    dims = inference[centres].dims or []
    if dims[1:] not in ([1, 1, 2], [2, 1, 1]) or len(outer) != 3:
        return None
    reshape = producer(centres, "Reshape")
    if reshape and inference[reshape.inputs[0]].dims == [*outer, 2]:
        return reshape.inputs[0]
    is_fixed = all(isinstance(extent, int) and extent > 0 for extent in outer)
    if is_fixed and dims[0] == outer[0] * outer[1] * outer[2]:
        return graph.Reshape(centres, [*outer, 2])
    return None


FUSIONS = [Fusion(flow_warp, _convert)]
