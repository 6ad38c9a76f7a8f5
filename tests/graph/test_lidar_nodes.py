"""Other projects' nodes for LiDAR models, against their meaning in dense PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import node_model, op_types, run_session
from torch import nn
from torch.nn import functional

import opgraft
from opgraft.pytorch.engine_module import EngineModule
from opgraft.runtimes.trt.build import BuildOptions, build_engine

FLOAT, INT32 = TensorProto.FLOAT, TensorProto.INT32
GRID = [6, 9, 8]


def graft(cli, path):
    """Returns the grafted file, and the reason of its first decision."""
    status, result, error = cli("graft", path, "-o", grafted := path.with_stem("grafted"))
    assert (status, result["foreign"]) == (0, {}), (result, error)
    return grafted, result["nodes"][0]["why"]


def assert_refused(cli, path, why):
    status, result, _ = cli("graft", path, "-o", left := path.with_stem("left"))
    assert (status, op_types(left)) == (0, op_types(path))
    assert result["foreign"]
    assert why in result["nodes"][0]["why"]


def engine_of_file(path):
    return EngineModule(
        build_engine(path, {}, BuildOptions(embed=False, optimization_level=0)).plan
    )


# NVIDIA's plugins for PointPillars.

PILLARS = {
    "max_voxels": 40,
    "max_num_points_per_voxel": 16,
    "point_cloud_range": [0.0, -1.0, -1.0, 2.0, 1.5, 1.0],
    "voxel_size": [0.25, 0.5, 2.0],
    "voxel_feature_num": 10,
}


def generator_model(path, frames, channels, **changes):
    inputs = {"points": (FLOAT, [frames, 150, channels]), "valid": (INT32, [frames])}
    outputs = {"pillars": (FLOAT, None), "coordinates": (INT32, None), "counts": (INT32, None)}
    return node_model(path, "VoxelGeneratorPlugin", "", inputs, outputs, 11, **PILLARS | changes)


def random_points(frames, channels):
    points = torch.rand(frames, 150, channels) * 3 - 1.2
    return points * torch.tensor([1.3] + [1] * (channels - 1)), torch.tensor(
        [150, 0, 70][:frames]
    ).int()


def expected_pillars(points, max_voxels, max_points, features):
    size, lower = torch.tensor([0.25, 0.5, 2]), torch.tensor([0, -1, -1])
    is_inside = ((points[:, :3] >= lower) & (points[:, :3] < torch.tensor([2, 1.5, 1]))).all(1)
    members = {}
    for point in points[is_inside]:
        members.setdefault(tuple(((point[:3] - lower) / size).int().tolist()), []).append(point)
    pillars, coordinates = torch.zeros(max_voxels, max_points, features), torch.zeros(max_voxels, 4)
    for row, (cell, own) in enumerate(list(members.items())[:max_voxels]):
        own = torch.stack(own[:max_points])
        xyz, centre = own[:, :3], (torch.tensor(cell) + 0.5) * size + lower
        pillars[row, : len(own)] = torch.cat([own, xyz - xyz.mean(0), xyz - centre], 1)[
            :, :features
        ]
        coordinates[row] = torch.tensor([0, 0, cell[1], cell[0]])
    return pillars, coordinates.int(), torch.tensor(min(len(members), max_voxels)).int()


@pytest.mark.parametrize(
    ("frames", "channels", "features", "limits"),
    [(1, 4, 10, (40, 16)), (3, 5, 10, (40, 16)), ("batch", 4, 9, (7, 2))],
)
def test_the_voxel_generator(cli, tmp_path, frames, channels, features, limits):
    names = ("max_voxels", "max_num_points_per_voxel", "voxel_feature_num")
    changes = dict(zip(names, (*limits, features), strict=True))
    path, _ = graft(cli, generator_model(tmp_path / "m.onnx", frames, channels, **changes))
    points, valid = random_points(1 if frames == 1 else 3, channels)
    each = [expected_pillars(x[:n], *limits, features) for x, n in zip(points, valid, strict=True)]
    expected = tuple(map(torch.stack, zip(*each, strict=True)))
    torch.testing.assert_close(run_session(opgraft.session(path), points, valid), expected)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"voxel_size": [0.3, 0.5, 2.0]}, "not a whole number of pillars"),
        ({"voxel_size": [0.25, 0.5]}, "voxel_size of 3"),
        ({"voxel_feature_num": 11}, "must be 1 to 10"),
        ({"max_voxels": None}, "must have the attribute max_voxels"),
    ],
)
def test_a_voxel_generator_that_differs_is_left(cli, tmp_path, change, why):
    assert_refused(cli, generator_model(tmp_path / "m.onnx", 1, 4, **change), why)


def scatter_model(path, frames, dtype=FLOAT):
    inputs = {
        "features": (dtype, [frames, 20, 64]),
        "coordinates": (INT32, [frames, 20, 4]),
        "counts": (INT32, [frames]),
    }
    outputs = {"y": (dtype, None)}
    return node_model(path, "PillarScatterPlugin", "", inputs, outputs, 11, dense_shape=[5, 8])


def scatter_inputs():
    cells = torch.stack([torch.randperm(40)[:20] for _ in range(3)])
    coordinates = torch.stack([cells * 0, cells * 0, cells // 8, cells % 8], 2).int()
    return torch.randn(3, 20, 64), coordinates, torch.tensor([20, 0, 7]).int()


@pytest.mark.parametrize(("frames", "dtype"), [(3, FLOAT), ("batch", TensorProto.FLOAT16)])
def test_the_pillar_scatter(cli, tmp_path, frames, dtype):
    path, _ = graft(cli, scatter_model(tmp_path / "m.onnx", frames, dtype))
    features, coordinates, counts = scatter_inputs()
    features = features if dtype == FLOAT else features.half()
    expected = features.new_zeros(3, 64, 5, 8)
    for frame, count in enumerate(counts):
        *_, y, x = coordinates[frame, :count].T
        expected[frame, :, y, x] = features[frame, :count].T
    assert torch.equal(run_session(opgraft.session(path), features, coordinates, counts), expected)


@pytest.mark.tensorrt
@pytest.mark.parametrize(("frames", "channels"), [(1, 4), (3, 4), (1, 5)])
def test_the_voxel_generator_equals_tensorrts(cli, tmp_path, frames, channels):
    """The plugin's order of pillars and of points differs from run to run, so both are sorted.

    The plugin of 8.6.0 counts the pillars of later frames, but leaves most of their points at zero.
    So the points are compared in the first frame only.
    """

    def in_order(pillars, coordinates, counts):
        is_used = torch.arange(pillars.shape[1]).to(counts) < counts[:, None]
        keys = (coordinates[..., 2] * 8 + coordinates[..., 3]).where(is_used, 99)
        pillars = pillars.take_along_dim(keys.argsort(1)[..., None, None], 1)[:1]
        return pillars.take_along_dim(pillars[..., 3:4].argsort(2), 2), keys.sort(1)[0], counts

    path = generator_model(tmp_path / "m.onnx", frames, channels)
    inputs = random_points(frames, channels)
    ours, theirs = (in_order(*engine_of_file(x)(*inputs)) for x in (graft(cli, path)[0], path))
    assert ours[2][0] > 20
    torch.testing.assert_close(ours, theirs)


@pytest.mark.tensorrt
def test_the_pillar_scatter_equals_tensorrts(cli, tmp_path):
    path, inputs = scatter_model(tmp_path / "m.onnx", 3), scatter_inputs()
    assert torch.equal(*(engine_of_file(x)(*inputs) for x in (graft(cli, path)[0], path)))


# Sparse convolutions. The oracle keeps a dense tensor, and a mask of its sites.


def random_sites(count, channels=4):
    cells = torch.randperm(np.prod(GRID))[:count]
    indices = torch.stack([cells * 0, *torch.unravel_index(cells, GRID)], 1).int()
    return torch.randn(count, channels), indices


def densified(features, indices, grid=GRID):
    dense = features.new_zeros(1, *grid, features.shape[1])
    dense[tuple(indices.long().T)] = features
    return dense.movedim(-1, 1)


def dense_layer(x, mask, weight, bias=None, stride=1):
    """With a stride of 1 it is a submanifold layer."""
    if stride > 1:
        mask = functional.max_pool3d(mask, 3, stride, 1)
    return functional.conv3d(x, weight.movedim(-1, 1), bias, stride, 1) * mask, mask


def libspconv_model(path, outputs=("y",), changes=None):
    """A residual block, a strided layer, its inverse and a dense output, as NVIDIA exports them."""
    weights = {f"w{i}": torch.randn(8, 3, 3, 3, 8 if i else 4) / 8 for i in range(4)}
    weights = {name: x.half() for name, x in (weights | {"b": torch.randn(8)}).items()}
    ranges = {"input0_dynamic_range": 2.0, "input1_dynamic_range": 2.0, "precision": "int8"}

    def conv(**own):
        sizes = {"kernel_size": [3] * 3, "stride": [1] * 3, "padding": [0] * 3, "dilation": [1] * 3}
        return {**sizes, "input_spatial_shape": GRID, "activation": "None", "groups": 1, **own}

    steps = {
        "a": ("SparseConvolution", ["0", "w0"], conv(subm=1, rulebook="res", activation="ReLU")),
        "c": ("SparseConvolution", ["a", "w1", "b"], conv(subm=1, rulebook="res")),
        "sum": ("QuantAdd", ["c", "a"], ranges),
        "block": ("Relu", ["sum"], {}),
        "down": (
            "SparseConvolution",
            ["block", "w2", "b"],
            conv(stride=[2] * 3, padding=[1] * 3, rulebook="down", output_bound=50),
        ),
        "up": (
            "SparseConvolution",
            ["down", "w3"],
            conv(inverse=1, rulebook="down", input_spatial_shape=[3, 5, 4], activation="Sigmoid"),
        ),
        "skip": ("Add", ["block", "up"], ranges),
        "dense": ("ScatterDense", ["skip"], {"format": "xyz", "output_shape": [1, 8, *GRID]}),
        "turned": ("Transpose", ["dense"], {"dims": [0, 1, 4, 2, 3]}),
        "y": ("Reshape", ["turned"], {"dims": [1, 64, 6, 9]}),
    }
    nodes = [
        helper.make_node(kind, inputs, [name], name, **attributes | (changes or {}).get(name, {}))
        for name, (kind, inputs, attributes) in steps.items()
    ]
    shapes = {"0": [1, 4], "y": [1, 64, 6, 9], "down": [1, 8]}
    first, *results = (
        helper.make_tensor_value_info(x, TensorProto.FLOAT16, shapes[x]) for x in ("0", *outputs)
    )
    tensors = [numpy_helper.from_array(x.numpy(), name) for name, x in weights.items()]
    graph = helper.make_graph(nodes, "scn", [first], results, tensors)
    opsets = [helper.make_opsetid("ai.onnx", 11)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path, {name: x.float() for name, x in weights.items()}


def libspconv_results(weights, features, indices):
    w0, w1, w2, w3, bias = weights.values()
    x, mask = densified(features.float(), indices), densified(torch.ones(len(indices), 1), indices)
    a = dense_layer(x, mask, w0)[0].relu()
    block = (dense_layer(a, mask, w1, bias)[0] + a).relu()
    down, _ = dense_layer(block, mask, w2, bias, stride=2)
    up = functional.conv_transpose3d(down, w3.movedim(-1, 0), None, 2, 1, (1, 0, 1)).sigmoid()
    return (block + up * mask).movedim(4, 2).flatten(1, 2), down


def test_libspconvs_file_gains_indices_and_counts(cli, tmp_path):
    path, weights = libspconv_model(tmp_path / "m.onnx", outputs=("y", "down"))
    path, why = graft(cli, path)
    assert "gains the inputs indices, count, and its int8 layers" in why
    assert op_types(path).count("sparse_neighbours") == 2  # One of them is the inverse layer's.
    session = opgraft.session(path)
    assert [x.name for x in session.get_outputs()] == ["y", "down", "down_indices", "down_count"]

    for capacity, count in [(15, 12), (9, 9), (4, 0), (300, 300)]:
        features, indices = random_sites(capacity)
        inputs = features.half(), indices, torch.tensor([count]).int()
        y, rows, sites, used = run_session(session, *inputs)
        if capacity == 300:
            assert used.item() == -60  # The output_bound is 50.
            assert y.isnan().all()
            continue
        found = y.float(), densified(rows[:used].float(), sites[:used], [3, 5, 4])
        expected = libspconv_results(weights, inputs[0][:count], indices[:count])
        torch.testing.assert_close(found, expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(
    ("node", "change", "why"),
    [
        ("c", {"activation": "LeakyReLU"}, "activation must be None, ReLU or Sigmoid"),
        ("c", {"groups": 2}, "neither transposed nor grouped"),
        ("c", {"dilation": [2, 1, 1]}, "rulebook 'res' was made for other sites or another kernel"),
        ("c", {"kernel_size": [1, 1, 1]}, "layout of a 1x1x1 weight"),
        ("a", {"kernel_size": [1, 3, 9]}, "its weight must be [O, *[1, 3, 9], C]"),
        ("a", {"input_spatial_shape": None}, "must have the attribute input_spatial_shape"),
        ("down", {"output_spatial_shape": [3, 4, 4]}, "the layers before it give [3, 5, 4]"),
        ("down", {"stride": [0, 2, 2]}, "stride must be 3 integers of at least 1"),
        ("up", {"rulebook": "res"}, "not at the outputs of a strided layer 'res'"),
        ("dense", {"output_layout": "NCHW32"}, "output_layout must be NCHW"),
    ],
)
def test_a_libspconv_file_that_differs_is_left_whole(cli, tmp_path, node, change, why):
    path, _ = libspconv_model(tmp_path / "m.onnx", changes={node: change})
    assert_refused(cli, path, why)
    assert_refused(cli, path, f"node {node!r}: ")


class AutowareNode(torch.autograd.Function):
    """Exports as one of Autoware's nodes. The results only need the right ranks and types."""

    @staticmethod
    def forward(ctx, name, attributes, results, *inputs):
        return tuple(torch.zeros(shape, dtype=inputs[0].dtype) for shape in results)

    @staticmethod
    def symbolic(g, name, attributes, results, *inputs):
        outputs = g.op(f"autoware::{name}", *inputs, **attributes, outputs=len(results))
        for output, shape in zip(outputs if results[1:] else [outputs], results, strict=True):
            sizes = [None if size == AutowareModel.ROWS else size for size in shape]
            output.setType(inputs[0].type().with_sizes(sizes))
        return outputs


class AutowareModel(nn.Module):
    """A submanifold layer, a strided one, and a residual submanifold one."""

    ROWS = 11

    def __init__(self, ending, is_native=False, **options):
        super().__init__()
        self.ending, self.is_native, self.options = ending, is_native, options
        self.weights = nn.ParameterList(torch.randn(8, 3, 3, 3, c) / 8 for c in (4, 8, 8))
        self.norm, self.bias = nn.BatchNorm1d(8), nn.Parameter(torch.randn(8))
        self.norm.running_mean.normal_()

    def layer(self, features, indices, weight, grid, stride, *bias, **options):
        sizes = {"ksize_i": [3] * 3, "stride_i": [stride] * 3, "padding_i": [stride - 1] * 3}
        sizes |= {"batch_size_i": 1, "spatial_shape_i": grid, "subm_i": int(stride == 1)}
        n = self.ROWS
        if self.is_native:
            names, shapes = ("GetIndicePairs", "IndiceConv"), [(2, 27, n), (27,), ()]
        else:
            names = "GetIndicePairsImplicitGemm", "ImplicitGemm"
            shapes = [(27, n), (n, 1), (n,), ()]
        indices, *pairs = AutowareNode.apply(names[0], sizes, [(n, 4), *shapes], indices)
        [y] = AutowareNode.apply(names[1], options, [(n, 8)], features, weight, *pairs[:3], *bias)
        return y, indices

    def forward(self, features, indices):
        bias = [self.bias] if self.options else []
        x, indices = self.layer(features, indices, self.weights[0], GRID, 1, *bias, **self.options)
        x, indices = self.layer(x.relu(), indices, self.weights[1], GRID, 2)
        x = self.norm(x).relu() + self.bias
        y, indices = self.layer(x, indices, self.weights[2], [3, 5, 4], 1)
        return self.ending((y + x).relu(), indices)

    @torch.no_grad()
    def expected(self, features, indices):
        x, mask = densified(features, indices), densified(torch.ones(len(indices), 1), indices)
        x, _ = dense_layer(x, mask, self.weights[0], self.bias if self.options else None)
        x = functional.leaky_relu(x, self.options.get("act_alpha_f", 1.0))
        x, mask = dense_layer(x.relu(), mask, self.weights[1], stride=2)
        x = (self.norm(x.flatten(2)).relu() + self.bias[:, None]).view_as(x) * mask
        return (dense_layer(x, mask, self.weights[2])[0] + x).relu(), mask

    def export(self, path):
        names = ["features", "indices"]
        axes = {"input_names": names, "dynamic_axes": {name: {0: "voxels"} for name in names}}
        inputs = random_sites(self.ROWS)
        torch.onnx.export(self.eval(), inputs, path, dynamo=False, opset_version=17, **axes)
        return path


def like_spconvs_dense(features, indices, background=0.0, order=range(4)):
    dense = features.new_full((1, 3, 5, 4, features.shape[1]), background)
    rows = indices.to(features.device).long().view(-1, indices.shape[1])
    dense[(*(rows[:, i] for i in order), ...)] = features.view(indices.shape[0], features.shape[1])
    return dense.permute(0, 4, 1, 2, 3).contiguous()


@pytest.mark.parametrize(
    "options", [{}, {"is_native": True}, {"act_type_i": 3, "act_alpha_f": -0.25}], ids=str
)
def test_autowares_nodes_lose_their_data_dependent_sizes(cli, tmp_path, options):
    model = AutowareModel(like_spconvs_dense, **options)
    path, _ = graft(cli, model.export(tmp_path / "m.onnx"))
    assert not {"NonZero", "ScatterND", "BatchNormalization"} & set(op_types(path))
    # What the convolutions could not take in: the bias, and a ReLU after a leaky one.
    assert [op_types(path).count(x) for x in ("Add", "Relu")] == [1, "act_type_i" in options]
    session = opgraft.session(path)
    for inputs in map(random_sites, (0, 1, 14, 200)):
        torch.testing.assert_close(run_session(session, *inputs), model.expected(*inputs)[0])


def test_any_other_reader_of_autowares_nodes_gets_the_rows_in_use(cli, tmp_path):
    def ending(features, indices):
        return features, indices, features.mean(0), like_spconvs_dense(features, indices, 7.0)

    model = AutowareModel(ending)
    path, why = graft(cli, model.export(tmp_path / "m.onnx"))
    assert "a size still depends on the data" in why
    features, indices, mean, dense = run_session(opgraft.session(path), *(x := random_sites(9)))
    expected, mask = model.expected(*x)
    assert len(features) == len(indices) == mask.sum() < 60
    torch.testing.assert_close(densified(features, indices, [3, 5, 4]), expected)
    torch.testing.assert_close(mean, features.mean(0))
    torch.testing.assert_close(dense, expected.where(mask > 0, 7))


def test_a_scatter_with_other_columns_is_not_taken_for_the_dense_tensor(cli, tmp_path):
    model = AutowareModel(lambda *x: like_spconvs_dense(*x, order=(0, 1, 3, 1)))
    assert "ScatterND" in op_types(graft(cli, model.export(tmp_path / "m.onnx"))[0])


@pytest.mark.parametrize(
    ("options", "why"),
    [({"act_type_i": 4}, "act_type must be 0 to 3"), ({"output_scale_f": 2.0}, "int8 layer")],
)
def test_an_autoware_file_that_differs_is_left_whole(cli, tmp_path, options, why):
    assert_refused(
        cli, AutowareModel(like_spconvs_dense, **options).export(tmp_path / "m.onnx"), why
    )


@pytest.mark.tensorrt
def test_sparse_files_build_as_engines(cli, tmp_path):
    def build(path, *shapes):
        profile = {name: ([1, width], [40, width], [40, width]) for name, width in shapes}
        options = BuildOptions(embed=False, optimization_level=0)
        return EngineModule(build_engine(path, profile, options).plan, cuda_graphs=True)

    path, weights = libspconv_model(tmp_path / "m.onnx")
    nvidias = build(graft(cli, path)[0], ("0", 4), ("indices", 4))
    model = AutowareModel(like_spconvs_dense)
    autowares = build(graft(cli, model.export(path))[0], ("features", 4), ("indices", 4))
    for count in (12, 3, 7):
        features, indices = random_sites(12)
        found = nvidias(features.half(), indices, torch.tensor([count]).int())
        expected, _ = libspconv_results(weights, features[:count].half(), indices[:count])
        torch.testing.assert_close(found.float(), expected, rtol=5e-3, atol=5e-3)
        torch.testing.assert_close(
            autowares(features, indices), model.expected(features, indices)[0]
        )
    assert (nvidias.num_graphs, autowares.num_graphs) == (1, 1)
