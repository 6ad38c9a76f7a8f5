"""opgraft.sparse: spconv's modules, eagerly and exported."""

import collections
import copy
import importlib.util
import pickle

import onnx
import pytest
import torch
from support import Lambda, engine_of, run_session
from torch import nn
from torch.nn import functional

import opgraft
from opgraft import sparse

SHAPE = [9, 12, 10]


def scene(rows, channels=5, device="cpu"):
    cells = torch.randperm(2 * 9 * 12 * 10)[:rows]
    indices = torch.stack(torch.unravel_index(cells, [2, *SHAPE]), 1).int()
    return torch.randn(rows, channels).to(device), indices.to(device)


def unet(spconv):
    """Written as for spconv, which may be either package."""

    def normed(conv):
        return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, eps=1e-3), nn.ReLU())

    class Block(spconv.SparseModule):
        def __init__(self, channels, key):
            super().__init__()
            self.first = normed(spconv.SubMConv3d(channels, channels, 3, padding=1, indice_key=key))
            self.conv = spconv.SubMConv3d(channels, channels, 3, bias=False, indice_key=key)
            self.norm = nn.BatchNorm1d(channels)

        def forward(self, x):
            y = self.conv(self.first(x))
            y = y.replace_feature(self.norm(y.features))
            return y.replace_feature((y.features + x.features).relu())

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = spconv.SparseSequential(
                normed(spconv.SubMConv3d(5, 8, 3, indice_key="top")),
                normed(spconv.SparseConv3d(8, 16, 3, 2, (0, 1, 1), indice_key="down")),
                Block(16, "low"),
                normed(spconv.SparseInverseConv3d(16, 8, 3, "down")),
                Block(8, "top"),
                spconv.SubMConv3d(8, 6, 1),
                spconv.SparseConvTranspose3d(6, 4, (2, 1, 3), (2, 1, 1), (0, 0, 1)),
            )

        def forward(self, features, indices, count=None):
            padded = {} if count is None else {"count": count}
            return self.layers(
                spconv.SparseConvTensor(features, indices, SHAPE, 2, **padded)
            ).dense()

    model = Network().eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.1 if name.endswith("var") else -0.3, 0.9)
    return model


def dense_unet(model, features, indices):
    """The same network with dense convolutions, masked after each layer."""
    x = torch.zeros(2, *SHAPE, 6).index_put(
        tuple(indices.long().T), functional.pad(features, (0, 1), value=1)
    )
    x, top = x.movedim(-1, 1).split(5, 1)
    low = functional.max_pool3d(top, 3, 2, (0, 1, 1))

    def convolve(conv, x, padding=1, **options):
        return functional.conv3d(
            x, conv.weight.movedim(-1, 1), conv.bias, padding=padding, **options
        )

    def transposed(conv, x, *sizes):
        return functional.conv_transpose3d(x, conv.weight.movedim(-1, 0), conv.bias, *sizes)

    def norm(layer, x):
        return layer(x.flatten(2)).view_as(x)

    def block(layer, x, mask):
        y = norm(layer.first[1], convolve(layer.first[0], x)).relu() * mask
        return (norm(layer.norm, convolve(layer.conv, y)) + x).relu() * mask

    first, down, inner, up, outer, pointwise, last = model.layers
    x = norm(first[1], convolve(first[0], x)).relu() * top
    x = norm(down[1], convolve(down[0], x, (0, 1, 1), stride=2)).relu() * low
    x = transposed(up[0], block(inner, x, low), 2, (0, 1, 1), (0, 1, 1))
    x = block(outer, norm(up[1], x).relu() * top, top)
    x = (x.movedim(1, -1) @ pointwise.weight.view(8, 6) + pointwise.bias).movedim(-1, 1) * top
    sizes = ((2, 1, 1), (0, 0, 1))
    reached = functional.conv_transpose3d(top, torch.ones(1, 1, 2, 1, 3), None, *sizes) > 0
    return transposed(last, x, *sizes) * reached


@pytest.mark.parametrize("rows", [0, 1, 150, 2160])
def test_a_network_equals_its_dense_form(launch, rows):
    model, (features, indices) = unet(sparse), scene(rows)
    expected = dense_unet(model, features, indices)
    inputs = [x.to(launch.device) for x in (features, indices)]
    model.to(launch.device)(*inputs)  # cuBLAS cannot start up while a graph is being captured.
    torch.testing.assert_close(launch(model, *inputs).cpu(), expected, atol=1e-4, rtol=1e-4)
    padded = [functional.pad(x, (0, 0, 0, 9), value=1) for x in inputs]
    count = torch.tensor([rows], device=launch.device)
    torch.testing.assert_close(launch(model, *padded, count).cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("spconv"), reason="needs spconv")
def test_a_checkpoint_of_spconv_gives_its_results():
    theirs, ours = unet(importlib.import_module("spconv.pytorch")).cuda(), unet(sparse).cuda()
    ours.load_state_dict(theirs.state_dict())
    inputs = scene(300, device="cuda")
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*has no function body")
def test_an_export_folds_norms_shares_maps_and_takes_any_size(cli, tmp_path):
    model, rows = unet(sparse), {0: torch.export.Dim("rows", min=2, max=3000)}
    opgraft.export(model, scene(150), path := tmp_path / "unet.onnx", (rows, rows))
    nodes = onnx.load(path).graph.node
    kinds = collections.Counter(x.op_type for x in nodes)
    assert (kinds["BatchNormalization"], kinds["Relu"]) == (0, 0)
    assert (kinds["sparse_conv"], kinds["sparse_neighbours"], kinds["sparse_output_sites"]) == (
        8,
        3,
        2,
    )
    assert {y.i for x in nodes for y in x.attribute if y.name == "fill_padding"} == {0}
    inputs = scene(700)
    torch.testing.assert_close(
        run_session(opgraft.session(path), *inputs), model(*inputs), atol=1e-4, rtol=1e-4
    )


class Features(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = sparse.SparseSequential(*layers)
        self.eval()

    def forward(self, features, indices, count):
        y = self.layers(sparse.SparseConvTensor(features, indices, SHAPE, 2, count=count))
        return y.features if isinstance(y, sparse.SparseConvTensor) else y


@pytest.mark.filterwarnings("ignore:.*has no function body")
def test_padding_that_is_read_stays_as_in_pytorch(tmp_path):
    layers = [sparse.SubMConv3d(5, 4, 3), sparse.SparseMaxPool3d(2), sparse.SubMConv3d(4, 4, 3)]
    model = Features(*layers, norm := nn.BatchNorm1d(4))
    norm.running_mean.fill_(3)
    inputs = (*scene(40), torch.tensor([25], dtype=torch.int32))
    opgraft.export(model, inputs, path := tmp_path / "m.onnx")
    expected = model(*inputs).detach()
    assert (expected[-1] < -2.9).all()
    torch.testing.assert_close(run_session(opgraft.session(path), *inputs), expected)


@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_an_engine_equals_pytorch(precision):
    model, rows = unet(sparse).cuda(), {0: torch.export.Dim("rows", min=2, max=3000)}
    engine = engine_of(model, scene(150, device="cuda"), (rows, rows), precision=precision)
    for inputs in (scene(2000, device="cuda"), scene(2, device="cuda")):
        assert opgraft.relative_error(engine(*inputs).cpu(), model(*inputs).cpu()) < 3e-3


def test_pools(device):
    features, indices = scene(300, device=device)
    x = sparse.SparseConvTensor(features, indices, SHAPE, 2)
    dense, mask = x.dense(), x.replace_feature(torch.ones_like(features)).dense()
    share = functional.avg_pool3d(mask, 3, 2, 1)
    largest = functional.max_pool3d(dense.where(mask > 0, -torch.inf), 3, 2, 1)
    mean = functional.avg_pool3d(dense, 3, 2, 1) / share
    for pool, expected in [(sparse.SparseMaxPool3d, largest), (sparse.SparseAvgPool3d, mean)]:
        torch.testing.assert_close(pool(3, 2, 1)(x).dense(), expected.where(share > 0, 0))
    items = [features[indices[:, 0] == item] for item in range(2)]
    torch.testing.assert_close(
        sparse.SparseGlobalMaxPool()(x), torch.stack([y.amax(0) for y in items])
    )
    torch.testing.assert_close(
        sparse.SparseGlobalAvgPool()(x), torch.stack([y.mean(0) for y in items])
    )


def test_exported_max_pools_keep_a_nan_in_any_row(tmp_path):
    def pooled(features, indices):
        x = sparse.SparseConvTensor(features, indices, [2, 2, 2], 1)
        return sparse.SparseMaxPool3d(2, 2)(x).dense(), sparse.SparseGlobalMaxPool()(x)

    features, indices = torch.randn(8, 9), torch.ones(1, 2, 2, 2).nonzero().int()
    opgraft.export(Lambda(pooled), (features, indices), path := tmp_path / "m.onnx")
    features.fill_diagonal_(torch.nan)
    for found in run_session(opgraft.session(path), features, indices):
        torch.testing.assert_close(found.flatten(), features.amax(0), equal_nan=True)


def test_an_overflow_is_an_error_or_a_count_and_nans():
    model, inputs = unet(sparse), scene(150)
    sparse.set_capacity(model.layers[1], 10)
    with pytest.raises(opgraft.Error, match=r"needs \d+ rows, but its capacity is 10"):
        model(*inputs)
    assert model(*inputs, torch.tensor(150)).isnan().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_map_is_not_used_for_other_sites(mode):
    def assert_is_fresh(x):
        expected = conv(sparse.SparseConvTensor(x.features, x.indices, SHAPE, 2))
        assert torch.equal(conv(x).features, expected.features)

    conv = sparse.SubMConv3d(5, 5, 3)
    with mode():
        x = conv(sparse.SparseConvTensor(*scene(900), SHAPE, 2))
        x.indices[:, 1:] *= 2
        assert_is_fresh(x)
        x.features, x.indices = x.features[100:], x.indices[100:]
        assert_is_fresh(x)


def test_counts_follow_what_models_do_to_tensors():
    down, up = (
        sparse.SparseConv3d(5, 5, 2, 2, indice_key="d"),
        sparse.SparseInverseConv3d(5, 5, 2, "d"),
    )
    x = sparse.SparseConvTensor(*scene(90), SHAPE, 2, count=torch.tensor(60))
    low, moved = down(x), down(x)
    moved.indices = (
        moved.indices * torch.tensor([1, 1, 1, -1]).int() + torch.tensor([0, 0, 0, 4]).int()
    )
    both = low.replace_feature(torch.cat([low.features, moved.features]))
    both.indices = torch.cat([low.indices, moved.indices])
    assert torch.equal(both.dense() != 0, (low.dense() != 0) | (moved.dense() != 0))
    with pytest.raises(opgraft.Error, match="give a new count"):
        x.select_by_index(torch.arange(5))

    sparse.set_capacity(down, 3)
    low = down(x)
    for y in [
        sparse.SparseConvTensor(low.features, low.indices, low.spatial_shape, 2),
        low.select_by_index(torch.arange(2)),
        x + up(low),
        sparse.JoinTable()([x, up(low)]),
        sparse.SubMConv3d(5, 5, 3)(x, up(low)),
    ]:
        assert y.count == low.count < 0


def test_a_layers_padded_rows_may_be_reordered_and_then_selected():
    down, conv = sparse.SparseConv3d(5, 5, 3, 2), sparse.SubMConv3d(5, 5, 3)
    x = down(sparse.SparseConvTensor(*scene(30), SHAPE, 2, count=torch.tensor(20)))
    same, flipped = x.shadow_copy(), x.replace_feature(x.features.flip(0))
    same.indices, flipped.indices = x.indices.clone(), x.indices.flip(0)
    assert same.count == x.count
    torch.testing.assert_close(conv(flipped).dense(), conv(x).dense())
    assert torch.equal(same.select_by_index(same.indices[:, 0] >= 0).dense(), x.dense())


@pytest.mark.skipif(torch.__version__ < "2.16", reason="it cannot compile copy.copy")
def test_torch_compile_makes_one_graph_of_a_padded_network():
    model = Features(sparse.SubMConv3d(5, 4, 3), sparse.SparseConv3d(4, 4, 2, 2))
    inputs = (*scene(40), torch.tensor([25], dtype=torch.int32))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore:.*has no function body")
def test_norms_export_after_a_number_of_rows_that_depends_on_the_data(tmp_path):
    norm = nn.BatchNorm1d(5)
    layers = sparse.SparseSequential(sparse.SparseConv3d(5, 5, 2, 2), norm).eval()

    def forward(points):
        means, cells, _ = opgraft.ops.voxelize(points, [1] * 3, [0] * 3 + [8] * 3, mean=True)
        kept = (features := norm(means))[:, 3] > 2
        x = sparse.SparseConvTensor(features[kept], functional.pad(cells[kept], (1, 0)), SHAPE, 1)
        return layers(x).dense()

    model, points, path = Lambda(forward), 8 * torch.rand(50, 5), tmp_path / "m.onnx"
    model.layers = layers
    assert opgraft.export(model.eval(), points, path) == []
    for frame in (points, points + 8):  # The second has no point in the grid.
        torch.testing.assert_close(run_session(opgraft.session(path), frame), model(frame))


@pytest.mark.slow
def test_a_wrong_export_is_refused(tmp_path):
    def merged(features, indices):
        """The legacy exporter's index_add keeps one term, and ONNX Runtime has no int32 Unique."""
        _, rows = indices[:, 0].unique(return_inverse=True)
        sums = torch.zeros_like(features).index_add(0, rows, features)
        return sums if features.any() else features

    def dense(features, indices):
        """The export fixes the batch size. A result that is mostly zeros must not hide that."""
        x = sparse.SparseConvTensor(features, indices, SHAPE, features.shape[0] // 10)
        return pool(x).dense()

    pool, rows = sparse.SparseMaxPool3d(1), {0: torch.export.Dim.DYNAMIC}
    with pytest.raises(opgraft.Error, match="file is wrong: on the example"):
        opgraft.export(Lambda(merged), scene(20), tmp_path / "m.onnx")
    with pytest.raises(opgraft.Error, match="the export is wrong at"):
        opgraft.export(Lambda(dense), scene(20), tmp_path / "m.onnx", ((rows, rows),))


def test_an_export_that_would_read_the_padding_is_refused(tmp_path):
    class Centred(nn.Module):
        def forward(self, features):
            return features - features.mean(0)

    model = Features(sparse.SparseConv3d(5, 4, 3, 2), Centred(), sparse.ToDense())
    with pytest.raises(opgraft.Error, match=r"wrong on its example.*from x\.count on"):
        opgraft.export(model, (*scene(20), None), tmp_path / "m.onnx")


def test_containers_copies_and_fused_activations():
    x = sparse.SparseConvTensor.from_dense(dense := torch.randn(2, 6, 7, 3).relu())
    assert torch.equal(x.dense(channels_first=False), dense)
    conv = sparse.SubMConv2d(3, 3, 3, act_type=sparse.Activation.LeakyReLU, act_alpha=0.2)
    plain = pickle.loads(pickle.dumps(copy.deepcopy(conv)))
    plain.act_type = sparse.Activation.None_
    branches = sparse.ConcatTable().add(plain).add(sparse.Identity())
    summed = sparse.SparseSequential(branches, sparse.AddTable(), act=nn.LeakyReLU(0.2))
    torch.testing.assert_close(conv(x, x).features, summed(x).features)
    assert sparse.JoinTable()([x, x]).features.shape[1] == 6


def test_a_checkpoint_need_not_have_the_recorded_count():
    recording = sparse.SparseConv3d(5, 5, 3, record_voxel_count=True)
    recording.load_state_dict(sparse.SparseConv3d(5, 5, 3).state_dict())


def test_refusals():
    features, indices = scene(9)
    x = sparse.SparseConvTensor(features, indices, SHAPE, 2)
    for call, message in [
        (lambda: sparse.SparseConvTensor(features, indices.long(), SHAPE, 2), "must be int32"),
        (lambda: x.replace_feature(features[1:]).dense(), "with the 9 rows of indices"),
        (lambda: sparse.SparseInverseConv3d(5, 5, 3, "none")(x), "has the key 'none'"),
        (lambda: sparse.SparseConvTensor(features, indices, SHAPE, 2, count=5), "one element"),
        (lambda: sparse.SubMConv3d(5, 5, 1)(features), "got a torch.Tensor"),
        (lambda: sparse.SparseMaxPool3d(10)(x), "has no output for the spatial shape"),
        (lambda: sparse.set_capacity(nn.ReLU(), 1e3), "rows must be an integer"),
        (lambda: sparse.SubMConv2d(5, 5, 3)(x), "got the spatial shape"),
        (lambda: sparse.SubMConv3d(5, 5, (3, 3)), "kernel_size must be 1 or 3 numbers"),
        (lambda: sparse.SubMConv3d(4, 5, 3)(x), "weight must be"),
    ]:
        with pytest.raises(opgraft.Error, match=message):
            call()


def test_torch_compile_leaves_an_exact_tensor_exact():
    layer = sparse.SparseConv3d(5, 4, 3, 2, 1)

    def mean(features, indices):
        return layer(sparse.SparseConvTensor(features, indices, SHAPE, 2)).features.mean(0)

    inputs = scene(40)
    torch.testing.assert_close(torch.compile(mean, backend="eager")(*inputs), mean(*inputs))
