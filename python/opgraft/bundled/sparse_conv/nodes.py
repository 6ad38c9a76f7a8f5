"""The nodes that the sparse ops can replace: NVIDIA's PillarScatterPlugin, and whole networks."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NetworkMapping, NodeMapping, NodeMatch
from opgraft.bundled import sparse_conv as ops
from opgraft.bundled.common.extent_checks import require_extent
from opgraft.bundled.sparse_conv import autoware_nodes, libspconv_nodes
from opgraft.graph.builder import INT32, Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import ANY_DOMAIN, required_attribute, typed_inputs


def _scatter_pillars(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    """Each frame has its own rows and count. Its unused rows get a site outside the grid."""
    g.require_opset(11)
    features, coordinates, counts = typed_inputs(node, inference, 3)
    if len(plane := required_attribute(node, "dense_shape", [])) != 2:
        raise Inexact(f"its dense_shape must be a height and a width, got {plane}")
    if inference[features].rank not in (3, None):
        raise Inexact("its features must be [B, pillars, C]")
    coordinates = require_extent(g, inference, coordinates, 2, 4, rank=3)
    frames, places = (g.Cast(g.positions(features, axis), to=INT32) for axis in (0, 1))
    is_used = g.Less(places, g.Reshape(g.Cast(counts, to=INT32), [-1, 1]))
    batch = g.unsqueezed(g.Where(is_used, g.unsqueezed(frames, [1]), np.int32(-1)), [2])
    sites = g.Concat(batch, g.Cast(g.Gather(coordinates, [2, 3], axis=2), to=INT32), axis=2)
    features, sites = g.Flatten(features, axis=2), g.Flatten(sites, axis=2)
    count = g.Cast(g.extents(sites, 0), to=INT32)
    grid = g.Concat(g.Shape(frames), plane, axis=0)
    return NodeMatch(g.call(ops.sparse_to_dense, [features, sites, count, grid]), THIRD_PARTY)


MAPPINGS = {"sparse_to_dense": [NodeMapping(ANY_DOMAIN, "PillarScatterPlugin", _scatter_pillars)]}

_OPS = (ops.sparse_neighbours, ops.sparse_output_sites, ops.sparse_conv, ops.sparse_to_dense)
NETWORKS = {
    "sparse_conv": [
        NetworkMapping(("", "ai.onnx"), libspconv_nodes.NODES, libspconv_nodes.convert, _OPS),
        NetworkMapping(("autoware",), autoware_nodes.NODES, autoware_nodes.convert, _OPS),
    ]
}
