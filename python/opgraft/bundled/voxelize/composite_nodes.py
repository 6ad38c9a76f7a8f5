"""NVIDIA's VoxelGeneratorPlugin: pillars, whose points are decorated as PointPillars has them."""

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import THIRD_PARTY, Inexact, NodeMapping, NodeMatch
from opgraft.bundled.voxelize import voxelize
from opgraft.graph.builder import FLOAT, INT32, Builder
from opgraft.graph.inference import Inference
from opgraft.graph.node_reading import ANY_DOMAIN, required_attribute, typed_inputs


def _grid(node: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Returns the size of a voxel, and the range's lower and upper corner."""
    size = np.array(required_attribute(node, "voxel_size", []), np.float32)
    limits = np.array(required_attribute(node, "point_cloud_range", []), np.float32)
    if (size.shape, limits.shape) != ((3,), (6,)) or not (size > 0).all():
        raise Inexact("it must have a voxel_size of 3 positive numbers, and a range of 6")
    cells = (limits[3:5] - limits[:2]) / size[:2]
    if not np.allclose(cells, cells.round(), rtol=1e-6, atol=1e-3):
        raise Inexact("its point_cloud_range is not a whole number of pillars")
    return size, limits.reshape(2, 3)


def _decorated(g: Builder, voxels: ir.Value, sizes: ir.Value, centres: ir.Value) -> ir.Value:
    """Appends each point's offsets from the mean of its pillar's points, and from its centre."""
    xyz = g.Slice(voxels, [0], [3], [3])
    divisors = g.Max(g.Cast(sizes, to=FLOAT), 1.0)
    means = g.Div(g.reduced("Sum", xyz, [2], keepdims=True), divisors)
    return g.Concat(voxels, g.Sub(xyz, means), g.Sub(xyz, centres), axis=3)


def _generate(node: ir.Node, g: Builder, inference: Inference) -> NodeMatch:
    g.require_opset(11)
    points, point_count = typed_inputs(node, inference, 2, outputs=3)
    max_voxels, max_points, features = (
        required_attribute(node, name, 0)
        for name in ("max_voxels", "max_num_points_per_voxel", "voxel_feature_num")
    )
    dims = inference[points].dims or ()
    if len(dims) != 3 or not isinstance(dims[2], int):
        raise Inexact("its points must be [B, N, C], with a known C")
    if features not in range(1, dims[2] + 7):
        raise Inexact(f"its voxel_feature_num must be 1 to {dims[2] + 6}, got {features}")
    size, (lower, upper) = _grid(node)
    # The plugin has one layer of cells, whatever the height of a voxel.
    voxels, indices, sizes, _, occupied = g.call(
        voxelize,
        [g.widened(points), g.Cast(point_count, to=INT32)],
        voxel_size=[*size[:2].tolist(), float(upper[2] - lower[2])],
        coors_range=[*lower.tolist(), *upper.tolist()],
        max_points=max_points,
        max_voxels=max_voxels,
        truncate=True,
    )
    limit = np.int32(max_voxels)
    counts = g.Where(g.Less(occupied, limit), occupied, limit)

    # The op packs the frames' pillars together, and the plugin gives each frame its own rows.
    places = np.arange(max_voxels, dtype=np.int32)[None]
    if dims[0] == 1:
        voxels, indices, sizes = (g.unsqueezed(x, [0]) for x in (voxels, indices, sizes))
    else:
        frames = g.positions(counts, 0)
        earlier = g.Where(g.Less(frames, g.unsqueezed(frames, [1])), counts, np.int32(0))
        rows = g.Add(g.reduced("Sum", earlier, [1], keepdims=True), places)
        voxels, indices, sizes = (g.Gather(x, rows) for x in (voxels, indices, sizes))
    is_used = g.unsqueezed(g.Cast(g.Less(places, g.unsqueezed(counts, [1])), to=INT32), [2])
    coordinates = g.Mul(g.Mul(indices, is_used), np.array([0, 0, 1, 1], np.int32))
    sizes = g.unsqueezed(g.Mul(g.unsqueezed(sizes, [2]), is_used), [3])

    cells = g.Cast(g.Gather(coordinates, [[3, 2, 1]], axis=2), to=FLOAT)
    decorated = _decorated(g, voxels, sizes, g.Add(g.Mul(cells, size), size / 2 + lower))
    is_point = g.Less(np.arange(max_points, dtype=np.int32)[:, None], sizes)
    decorated = g.Where(is_point, g.Slice(decorated, [0], [features], [3]), 0.0)
    return NodeMatch([g.narrowed(decorated, like=points), coordinates, counts], THIRD_PARTY)


MAPPINGS = {"voxelize": [NodeMapping(ANY_DOMAIN, "VoxelGeneratorPlugin", _generate)]}
