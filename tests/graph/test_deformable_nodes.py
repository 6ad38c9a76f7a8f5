"""What the deformable ops stand in for: other projects' nodes, torchvision, the per-level form."""

import functools

import onnx
import pytest
import torch
import torchvision
from support import Lambda, assert_as_exact_as, graft_and_run, op_types, run_session
from torch.export import Dim

import opgraft
from opgraft.bundled.ms_deform_attn import cases as attention

LEVELS = [(8, 8), (4, 4), (2, 2)]


def attention_inputs(images=2, queries=5, levels=LEVELS):
    value = torch.randn(images, sum(h * w for h, w in levels), 2, 8)
    locations = torch.rand(images, queries, 2, len(levels), 4, 2)
    return value, locations, torch.rand(locations.shape[:-1])


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("op_type", "domain", "axes"),
    [
        ("MMCVMultiScaleDeformableAttention", "mmdeploy", (16,)),
        ("MultiscaleDeformableAttnPlugin_TRT", "", (2, 8)),
        ("MultiscaleDeformableAttnPlugin_TRT", "trt.plugins", (2, 8)),
    ],
)
def test_attention_nodes(cli, tmp_path, dtype, index_type, op_type, domain, axes):
    value, *rest = (each.to(dtype) for each in attention_inputs())
    tables = [each.to(index_type) for each in attention.level_tables(LEVELS)]
    y, _ = graft_and_run(cli, tmp_path / "m.onnx", op_type, domain, [value, *tables, *rest])
    assert y.shape == (2, 5, *axes)
    assert_as_exact_as(attention.per_level_form, y.flatten(2), value, LEVELS, *rest)


def convolution_inputs(extents):
    shapes = [(2, 4, 7, 9), (2, 18, *extents), (2, 9, *extents), (6, 4, 3, 3), (6,)]
    return list(map(torch.randn, shapes))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("op_type", "domain"), [("MMCVModulatedDeformConv2d", "mmcv"), ("ModulatedDeformConv2d", "TRT")]
)
def test_modulated_convolutions(cli, tmp_path, op_type, domain, has_bias):
    x, offset, mask, weight, *bias = tensors = convolution_inputs((4, 9))[: 4 + has_bias]
    sizes = {"stride": [2, 1], "padding": [1, 1], "dilation": [1, 1]}
    y, why = graft_and_run(cli, tmp_path / "m.onnx", op_type, domain, tensors, **sizes)
    assert_as_exact_as(
        torchvision.ops.deform_conv2d, y, x, offset, weight, *bias, mask=mask, **sizes
    )
    assert "its stride is read height first" in why


def test_mmdeploys_plain_convolution(cli, tmp_path):
    x, offset, _, weight, _ = convolution_inputs((9, 7))
    node = (tmp_path / "m.onnx", "MMCVDeformConv2d", "mmdeploy", [x, offset, weight])
    y, _ = graft_and_run(cli, *node, padding=[2, 2, 0, 0])
    assert_as_exact_as(torchvision.ops.deform_conv2d, y, x, offset, weight, padding=(2, 0))


def test_torchvisions_convolution_and_its_node_without_attributes(tmp_path):
    layer = torchvision.ops.DeformConv2d(4, 6, 3).eval()
    x, offset, mask, *_ = convolution_inputs((5, 7))
    opgraft.export(layer, (x, offset, mask), path := tmp_path / "m.onnx", graft=True)
    assert op_types(path) == ["deform_conv2d"]
    for name in ("stride", "padding", "dilation", "allow_tf32"):
        model = onnx.load(path)
        attributes = model.graph.node[0].attribute
        attributes.remove(next(each for each in attributes if each.name == name))
        onnx.save(model, changed := tmp_path / f"{name}.onnx")
        y = run_session(opgraft.session(changed), x, offset, mask)
        torch.testing.assert_close(y, layer(x, offset, mask))


def attend(value, spatial_shapes, sampling_locations, attention_weights, mode="plain"):
    shift = 0.01 * (mode != "plain")
    return attention.per_level_form(
        value, spatial_shapes, sampling_locations + shift, attention_weights
    )


class Attention(torch.nn.Module):
    def forward(self, value, locations, weights, mode="plain"):
        return attend(value, LEVELS, locations, weights, mode)


def test_a_function_is_swapped_only_where_it_was_shown_to_be_attention():
    model, args = Attention(), attention_inputs()
    assert "its results differ" in opgraft.graft(model, (*args, "shifted")).graft_report[0].why
    grafted = opgraft.graft(model, args)
    assert [(each.source, each.grafted) for each in grafted.graft_report] == [("attend", True)]
    for mode in ("plain", "shifted"):
        torch.testing.assert_close(grafted(*args, mode), model(*args, mode))


@pytest.mark.parametrize("levels", [LEVELS, LEVELS[:1]], ids=len)
@pytest.mark.parametrize("dynamo", [False, True])
def test_the_subgraph_with_an_open_batch(cli, tmp_path, levels, dynamo):
    model = Lambda(lambda value, *rest: attention.per_level_form(value, levels, *rest))
    names, batch = ["value", "locations", "weights"], Dim("batch")
    shapes = {"dynamic_shapes": (({0: batch},) * 3,)}
    options = shapes if dynamo else {"dynamic_axes": {name: {0: "batch"} for name in names}}
    path, args = tmp_path / "m.onnx", attention_inputs(levels=levels)
    torch.onnx.export(model, args, path, input_names=names, dynamo=dynamo, **options)
    decision, *_ = cli("graft", path, "-o", path)[1]["nodes"]
    assert decision["grafted"], decision["why"]
    assert set(op_types(path)) <= {"ms_deform_attn", "Constant", "Reshape"}
    args = attention_inputs(3, levels=levels)
    torch.testing.assert_close(run_session(opgraft.session(path), *args), model(*args))


def test_a_subgraph_with_another_meaning_stays(cli, tmp_path, monkeypatch):
    bordered = functools.partial(torch.nn.functional.grid_sample, padding_mode="border")
    monkeypatch.setattr(torch.nn.functional, "grid_sample", bordered)
    model = Lambda(lambda value, *rest: attention.per_level_form(value, LEVELS, *rest))
    torch.onnx.export(model, attention_inputs(), path := tmp_path / "m.onnx", dynamo=False)
    decision, *_ = cli("graft", path, "-o", path, "--ops", "ms_deform_attn")[1]["nodes"]
    assert "its results differ" in decision["why"]
    assert op_types(path).count("GridSample") == 3
