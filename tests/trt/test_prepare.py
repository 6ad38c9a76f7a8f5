"""`opgraft prepare`: models as the parser of a given TensorRT needs them."""

import shlex

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import HAS_OLD_RUNTIME, Lambda, op_types, plain_session, tensorrt_version, text_model
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error
from opgraft.graph.files import load_model
from opgraft.graph.model_inputs import random_inputs
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.package import find_builder
from opgraft.runtimes.trt.profile import make_profile

AXES = "<int64[2] axes = {1, -1}>"
# Nodes that the parser of TensorRT 8 misreads or lacks, each with its opset.
REWRITTEN = {
    **{
        kind: (20, f"{AXES} {{ p = Exp(x) y = {kind} <keepdims = 0> (p, axes) }}")
        for kind in (
            "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
            "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare",
        )
    },
    "all axes": (18, "{ y = ReduceMax(x) }"),
    "no axes": (18, "{ y = ReduceMean <noop_with_empty_axes = 1> (x) }"),
    "no axes to sum": (13, "<int64[0] none = {}> { y = ReduceSum <noop_with_empty_axes = 1> (x, none) }"),
    "value_ints": (18, "{ a = Constant <value_ints = [2]> () y = ReduceMean(x, a) }"),
    "value_int": (13, "{ i = Constant <value_int = 3> () y = Gather <axis = 1> (x, i) }"),
    "Shape": (15, "{ s = Shape <start = 1, end = -1> (x) y = Cast <to = 1> (s) }"),
    "Split": (18, "{ a, b, y = Split <axis = -1, num_outputs = 3> (x) }"),
    "Split of a dynamic axis": (18, "{ a, y = Split <axis = 2, num_outputs = 2> (x) }"),
    "Slice": (13, "<int64[2] a = {0, 1}, int64[2] b = {1, 3}> { y = Slice(x, a, b) }"),
    "GridSample linear": (20, '{ y = GridSample <mode = "linear"> (x, grid) }'),
    "GridSample cubic": (20, '{ y = GridSample <mode = "cubic"> (x, grid) }'),
    "Resize": (19, '<float[4] s = {1, 1, 2, 2}> { y = Resize <mode = "linear", antialias = 0> (x, , s) }'),
    "AveragePool": (19, "{ y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x) }"),
    "Gelu": (20, "{ y = Gelu(x) }"),
    "Gelu tanh": (20, '{ y = Gelu <approximate = "tanh"> (x) }'),
    "Mish": (18, "{ y = Mish(x) }"),
    "CastLike": (19, "<int32 two = {2}> { t = CastLike(two, x) y = Mul(x, t) }"),
    "IsInf": (20, "{ f = Floor(x) r = Div(x, f) i = IsInf <detect_negative = 0> (r) y = Cast <to = 1> (i) }"),
    "LayerNormalization": (17, "<float[7] s = {1, 2, 3, 4, 5, 6, 7}> { y = LayerNormalization(x, s, s) }"),
    "GroupNormalization": (21, "<float[4] s = {1, 2, 3, 4}> { y = GroupNormalization <num_groups = 2> (x, s, s) }"),
    "Trilu of infinities": (14, "<float low = {-1e30}, int64 k = {1}> { a = Mul(x, low) b = Mul(a, low) m = Trilu(b, k) y = Sigmoid(m) }"),
    "Trilu, lower": (14, "<int64 k = {-1}> { y = Trilu <upper = 0> (x, k) }"),
    "Trilu of bool": (14, "{ r = Round(x) b = Cast <to = 9> (r) t = Trilu(b) y = Cast <to = 1> (t) }"),
    "CumSum from infinity": (14, "<int64 axis = {-2}> { r = Relu(x) l = Log(r) c = CumSum(l, axis) y = Exp(c) }"),
    "CumSum, backwards": (14, "<int64 axis = {1}> { y = CumSum <exclusive = 1, reverse = 1> (x, axis) }"),
    "LogSoftmax": (13, "<float big = {200}> { l = Mul(x, big) y = LogSoftmax <axis = 1> (l) }"),
    "LogSoftmax of opset 11": (11, "{ y = LogSoftmax <axis = 2> (x) }"),
    "ReduceLogSumExp of large numbers": (13, "<float big = {200}> { l = Mul(x, big) y = ReduceLogSumExp <axes = [-1]> (l) }"),
    "InstanceNormalization": (17, "<float[4] s = {1, 2, 3, 4}> { y = InstanceNormalization(x, s, s) }"),
    "NonMaxSuppression of negative scores": (13, "<int64[3] a = {1, 9, 4}, int64[3] b = {1, 4, 9}, int64[1] n = {9}, float[1] t = {0.5}> "
                       "{ p = Reshape(grid, a) s = Reshape(grid, b) i = NonMaxSuppression(p, s, n, t) f = Cast <to = 1> (i) y = ReduceSum(f) }"),
    "a counted Loop": (13, "<int64 n = {3}, bool go = {1}> { y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[2, 3, 3, 2] e) { d = Identity(c) e = Abs(grid) }> }"),
    "AveragePool with ceil_mode": (19, "{ y = AveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 0], ceil_mode = 1, count_include_pad = 1> (x) }"),
    "AveragePool whose last window starts in the padding": (19, "{ y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1> (x) }"),
    "MaxPool whose last window starts in the padding": (19, "{ y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x) }"),
    "Mod": (13, "<float s = {1073741824}, int32[7] b = {7, -7, 3, -3, 2, -2, 11}> { l = Mul(x, s) a = Cast <to = 6> (l) m = Mod(a, b) y = Cast <to = 1> (m) }"),
    "a function": (18, '{ y = local.mean(x) } <domain: "local", opset_import: ["": 18]> mean (a) => (b) '
                       "{ c = Constant <value_ints = [1]> () b = ReduceMean(a, c) }"),
    "ArgMax of a vector": (13, "<int64[1] s = {-1}> { v = Reshape(x, s) i = ArgMax <axis = -1> (v) y = Cast <to = 1> (i) }"),
    "ArgMin of a vector in a function": (18, '<int64[1] s = {-1}> { v = Reshape(x, s) i = local.least(v) y = Cast <to = 1> (i) } '
                       '<domain: "local", opset_import: ["": 18]> least (a) => (b) { b = ArgMin <keepdims = 0> (a) }'),
    "int32 bias": (13, "<int32[7] b = {70000, -3, 1, 2, 3, 4, 5}, float s = {0.5}> { d = DequantizeLinear(b, s) y = Add(x, d) }"),
}  # fmt: skip
REFUSED = {
    "reduction='max'": '{ i = Cast <to = 7> (x) b = Cast <to = 3> (x) s = ScatterElements <reduction = "max"> (b, i, b) y = Cast <to = 1> (s) }',
    "antialias=1": '<float[4] s = {1, 1, 0.5, 0.5}> { y = Resize <mode = "linear", antialias = 1> (x, , s) }',
    "keep_aspect_ratio_policy": '{ s = Shape(x) y = Resize <keep_aspect_ratio_policy = "not_larger"> (x, , , s) }',
    "mode='wrap'": '<int64[8] p = {0, 0, 0, 1, 0, 0, 0, 1}> { y = Pad <mode = "wrap"> (x, p) }',
    "the input axes": "<int64[2] p = {1, 1}, int64[1] a = {3}> { y = Pad(x, p, , a) }",
    "2-D images only": "<int64[1] a = {2}> { v = Unsqueeze(x, a) y = GridSample(v, v) }",
    "axes must be constant": "<int64[1] s = {1}> { m = ReduceMax(x) r = Reshape(m, s) a = Cast <to = 7> (r) y = ReduceMin(x, a) }",
    "must not end before it": "<int64 n = {3}, bool go = {1}> { y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, float[] e) { d = Less(i, i) e = Identity(x) }> }",
    "lacks this node": "{ y = Hardmax(x) }",
    "does not fit int32": "<int64 big = {5000000000}> { i = Cast <to = 7> (x) j = Add(i, big) y = Cast <to = 1> (j) }",
    "bfloat16": "{ b = Cast <to = 16> (x) y = Cast <to = 1> (b) }",
}  # fmt: skip
SHAPES = {"x": (2, 4, 5, 7), "grid": (2, 3, 3, 2)}


def model_of(folder, opset, body):
    head = "g (float[2, 4, h, 7] x, float[2, 3, 3, 2] grid) => (float[] y) "
    return text_model(folder / "m.onnx", head + body, opset, domains=["local"])


def inputs_and_result(path):
    feeds = random_inputs(load_model(path), SHAPES)
    return feeds, plain_session(path).run(None, feeds)[0]


@pytest.mark.parametrize(("version", "opset"), [("8.5", 16), ("8.6", 17)])
@pytest.mark.parametrize("case", REWRITTEN)
def test_the_older_opset_means_the_same(cli, tmp_path, case, version, opset):
    if HAS_OLD_RUNTIME and (case == "no axes" or "ceil_mode" in REWRITTEN[case][1]):
        pytest.skip("this ONNX Runtime refuses or misreads the original")
    path, output = model_of(tmp_path, *REWRITTEN[case]), tmp_path / "out.onnx"
    status, _, error = cli("prepare", path, "-o", output, "--target", f"tensorrt:{version}")
    assert status == 0, error
    model = ir.load(output)
    assert model.opset_imports == {"": min(opset, REWRITTEN[case][0])}
    assert not model.functions
    for node in model.graph:
        assert node.op_type not in ("Gelu", "Mish", "CastLike", "GroupNormalization")
        assert not {"start", "value_int", "value_ints", "noop_with_empty_axes"} & set(
            node.attributes
        )
    feeds, expected = inputs_and_result(path)
    assert relative_error(plain_session(output).run(None, feeds)[0], expected) < 1e-5


@pytest.mark.tensorrt
@pytest.mark.parametrize("case", REWRITTEN)
def test_the_real_parser_reads_it_rightly(tmp_path, case):
    feeds, expected = inputs_and_result(path := model_of(tmp_path, *REWRITTEN[case]))
    if tensorrt_version().major > 8 and not case.startswith("GridSample"):
        pytest.skip("this is rewritten for TensorRT 8 only")
    profile = make_profile({"x": (2, 4, 3, 7)}, {"x": SHAPES["x"]}, {"x": (2, 4, 9, 7)})
    plan = build_engine(path, profile, BuildOptions(optimization_level=0)).plan
    assert relative_error(Engine(plan).run_arrays(feeds)[0], expected) < 1e-4


@pytest.mark.parametrize("case", [x for x in REWRITTEN if "a vector" in x or "bias" in x])
def test_later_versions_get_the_rewrites_of_what_all_refuse(cli, tmp_path, case):
    path, output = model_of(tmp_path, *REWRITTEN[case]), tmp_path / "out.onnx"
    assert not opgraft.diagnose(path, target="tensorrt:10.3").passed
    cli("prepare", path, "-o", output, "--target", "tensorrt:10.3")
    assert opgraft.diagnose(output, target="tensorrt:10.3").passed
    feeds, expected = inputs_and_result(path)
    np.testing.assert_array_equal(plain_session(output).run(None, feeds)[0], expected)
    if find_builder():
        profile = {"x": [SHAPES["x"]] * 3}
        assert build_engine(path, profile, BuildOptions(optimization_level=0)).plan


@pytest.mark.parametrize("cause", REFUSED)
def test_what_tensorrt_8_would_get_wrong_is_refused_by_name(cli, tmp_path, cause):
    body = REFUSED[cause].replace("{0}>", "{0}, int64[1] zero = {0}, int64[1] one = {1}>")
    path = model_of(tmp_path, 20, body)
    status, _, error = cli("prepare", path, "-o", tmp_path / "out.onnx", "--target", "tensorrt:8.6")
    assert (status, cause in error, "TensorRT 8.6 cannot take node" in error) == (2, True, True), (
        error
    )
    assert not (tmp_path / "out.onnx").exists()


def test_a_tensor_that_is_too_large_for_tensorrt_8_is_refused(cli, tmp_path):
    graph = "g (float[n, 65536, 32768] x) => (float[] y) { y = ReduceMax(x) }"
    path = text_model(tmp_path / "m.onnx", graph)
    error = cli("prepare", path, "-o", tmp_path / "out.onnx", "--target", "tensorrt:8.6")[2]
    assert "'x', which has 2^31 elements or more" in error


def test_wrong_arguments(cli, tmp_path):
    path, output = model_of(tmp_path, 20, "{ y = Relu(x) }"), tmp_path / "out.onnx"
    for words, cause in [
        (["-o", output, "--target", "tensorrt:8.4"], "8.5, 8.6, 10 or 11, got 'tensorrt:8.4'"),
        (["-o", output, "--target", "8.6"], "must be tensorrt:VERSION"),
        (["-o", output, "--target", "tensorrt:8.6", "--bf16"], "TensorRT 8.6 has no bf16"),
        (["-o", path, "--target", "tensorrt:10"], "would overwrite the model"),
    ]:
        status, _, error = cli("prepare", path, *words)
        assert (status, cause in error) == (2, True), error


def test_before_10_7_no_function_body_hides_the_plugin(cli, tmp_path):
    opgraft.export(Lambda(ops.silu), torch.ones(2), path := tmp_path / "m.onnx")
    assert (
        "from 9 to 10.6 they silently build the function body"
        in cli("doctor", path)[1]["nodes"][0]["fix"]
    )
    result = cli("prepare", path, "-o", tmp_path / "a.onnx", "--target", "tensorrt:10.3.0")[1]
    assert shlex.split(result["command"])[-2:] == [
        "--staticPlugins=./libopgraft_ops.so",
        "--stronglyTyped",
    ]
    opgraft.export(Lambda(ops.silu), torch.ones(2), tmp_path / "b.onnx", target="tensorrt:10.3")
    for name in ("a.onnx", "b.onnx"):
        assert (op_types(tmp_path / name), len(onnx.load(tmp_path / name).functions)) == (
            ["silu"],
            0,
        )


def test_an_export_has_no_grid_sample_that_the_parser_takes_for_nearest(tmp_path):
    def export(mode, **options):
        model = Lambda(lambda x, grid: functional.grid_sample(x, grid, mode, align_corners=False))
        args = (torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2))
        opgraft.export(model, args, tmp_path / "m.onnx", **options)
        return ir.load(tmp_path / "m.onnx").graph[0].attributes.get_string("mode")

    assert export("bilinear") is None
    assert export("bicubic", target="tensorrt:10.16") == "bicubic"
    with pytest.warns(UserWarning, match="cubic GridSample.*silently reads as nearest"):
        assert export("bicubic") == "cubic"


def test_the_form_of_plugins_for_tensorrt_8(cli, tmp_path):
    def function(x, boxes, scores):
        return ops.interpolate(x, (3, 5)), ops.bev_pool(*pooling, [2, 2]), ops.nms(boxes, scores)

    pooling = (torch.ones(3), torch.ones(1, 1), *[torch.zeros(1, dtype=torch.int64)] * 5)
    args = (torch.ones(1, 1, 2, 2).half(), torch.ones(6, 4), torch.ones(6))
    opgraft.export(Lambda(function), args, path := tmp_path / "m.onnx")
    result = cli(
        "prepare", path, "-o", output := tmp_path / "out.onnx", "--target", "tensorrt:8.5"
    )[1]
    assert {"--plugins=./libopgraft_ops.so", "--fp16"} <= set(shlex.split(result["command"]))
    nodes = {node.op_type: node for node in ir.load(output).graph}
    types = {
        name: list(nodes[name].attributes.get_ints("tensorrt8_types"))
        for name in ("bev_pool", "nms")
    }
    assert types == {"bev_pool": [1, 1, 6, 6, 6, 6, 6, 1, 1], "nms": [1, 1, 7, 6]}
    assert nodes["bev_pool"].inputs[-1].producer().op_type == "ConstantOfShape"
    assert "NonZero" in nodes

    assert cli("doctor", output)[0] == 0
    again = tmp_path / "again.onnx"
    assert cli("prepare", output, "-o", again, "--target", "tensorrt:8.5")[1]["libraries"]
    assert op_types(again) == op_types(output)
    assert (
        "prepared for TensorRT 8"
        in cli("prepare", output, "-o", again, "--target", "tensorrt:10")[2]
    )


def test_a_plugins_constant_tables_need_no_cast_for_tensorrt_8(cli, tmp_path):
    def function(value, locations, weights):
        tables = torch.tensor([[2, 3], [1, 2]]), torch.tensor([0, 6])
        return ops.ms_deform_attn(value, *tables, locations, weights)

    args = torch.ones(1, 8, 1, 4), torch.ones(1, 1, 1, 2, 1, 2), torch.ones(1, 1, 1, 2, 1)
    opgraft.export(Lambda(function), args, path := tmp_path / "m.onnx")
    cli("prepare", path, "-o", output := tmp_path / "out.onnx", "--target", "tensorrt:8.6")
    [node] = (node for node in ir.load(output).graph if node.op_type == "ms_deform_attn")
    tables = [ir.convenience.get_const_tensor(each).numpy() for each in node.inputs[1:3]]
    assert [(x.dtype, x.tolist()) for x in tables] == [
        (np.int32, [[2, 3], [1, 2]]),
        (np.int32, [0, 6]),
    ]


def test_narrowed_weights_are_constants_for_tensorrt_8(cli, tmp_path):
    model, x = torch.nn.Conv2d(2, 2, 1).eval(), torch.randn(1, 2, 3, 3)
    opgraft.export(model, x, path := tmp_path / "m.onnx")
    cli(
        "prepare", path, "-o", output := tmp_path / "out.onnx", "--target", "tensorrt:8.6", "--fp16"
    )
    assert op_types(output) == ["Cast", "Conv", "Cast"]
    session = plain_session(output)
    [found] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    np.testing.assert_allclose(found, model(x).detach(), atol=3e-3)
