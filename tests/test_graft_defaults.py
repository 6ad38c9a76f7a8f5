"""What `graft` leaves by default, since an op would make the model slower there."""

import pytest
import torch
from op_profile import ops_run
from support import Lambda, op_types, plain_session, run_session, text_model
from torch.nn import functional

import opgraft
from opgraft.base.op import loaded_ops
from opgraft.bundled.common.cpu_speed import _has_kernel


def grafted_nodes(cli, tmp_path, graph, *words):
    path = text_model(tmp_path / "m.onnx", graph, 19)
    nodes = cli("graft", path, "-o", path, *words)[1]["nodes"]
    return {node["where"] for node in nodes if node["grafted"]}


def test_constant_nodes_are_left_for_the_runtime_to_fold(cli, tmp_path):
    graph = """g (float[1,1,4,4] x, float[1,1,h,w] y) => (
        float[] fixed, float[] needed, float[] sized_at_run_time, float[] variable)
        <float[1,1,1,2] weight = {1, 2}, int64[2] first = {1, 1}> {
        table = Neg(weight)
        known = Shape(x)
        last = Shape<start = 2>(y)
        unknown = Concat<axis = 0>(first, last)
        fixed = Resize<mode = "cubic">(table,,, known)
        needed = Resize<mode = "cubic", antialias = 1>(table,,, known)
        sized_at_run_time = Resize<mode = "cubic">(table,,, unknown)
        variable = Resize<mode = "cubic">(y,,, known) }"""
    usual = {"sized_at_run_time", "variable"}
    assert grafted_nodes(cli, tmp_path, graph, "--target", "onnxruntime") == usual
    assert grafted_nodes(cli, tmp_path, graph) & {"needed", "fixed"} == {"needed"}
    assert len(grafted_nodes(cli, tmp_path, graph, "--ops", "all")) == 4


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_resizes_that_a_runtime_does_as_fast_are_left(cli, tmp_path, target):
    graph = """g (float[1,1,4,4] x, float[1,1,2,2,2] v, float[1,1,1,1] w) => (
        float[] nearest, float[] same, float[] smaller, float[] last, float[] volume, float[] y,
        uint8[] quantised)
        <float[4] up = {1, 1, 2, 2}, float[4] down = {1, 1, 0.5, 0.5},
        int64[4] as_is = {1, 1, 4, 4}, float[5] deep = {1, 1, 2, 2, 2}, float step = {0.1}> {
        nearest = Resize(x,, up)
        same = Resize<mode = "cubic">(x,,, as_is)
        smaller = Resize<mode = "linear">(x,, down)
        last = Resize<mode = "linear">(x,, up)
        volume = Resize<mode = "linear">(v,, deep)
        inner = Resize<mode = "linear">(x,, up)
        cubic = Resize<mode = "cubic">(x,, up)
        copied = Resize(x,, up)
        sum = Sum(inner, cubic, copied)
        rounded = Resize(x,, up)
        quantised = QuantizeLinear(rounded, step)
        y = Conv(sum, w) }"""
    grafted = grafted_nodes(cli, tmp_path, graph, "--target", target)
    assert grafted == {"nearest", "last", "volume", "cubic"}

    def calls(x):
        modes = ("nearest", "bilinear", "bicubic", "area")
        return [functional.interpolate(x, scale_factor=2.0, mode=mode) for mode in modes]

    report = opgraft.graft(Lambda(calls), torch.rand(1, 1, 4, 4), target=target).graft_report
    assert [each.grafted for each in report] == [False, False, True, True]


def test_forms_on_which_onnx_runtime_is_faster_are_left(cli, tmp_path):
    graph = """g (float[1,32,9,9] x, float[1,18,9,9] offset, float[1,2,9,9] one,
        float[1,72,9,9] four, float[32,32,3,3] w, float[32,1,3,3] thin, float[32,32,1,1] point,
        float[1,1,9,9] mask, float[2,4] boxes, int64[2] images)
        => (float[] dense, float[] depthwise, float[] pointwise, float[] grouped, float[] mean,
        float[] largest, float[] narrow, float[] channels_last, float[] pooled)
        <float[4] up = {1, 1, 2, 2}, float[4] middle = {1, 2, 2, 1}> {
        dense = DeformConv<pads = [1, 1, 1, 1]>(x, w, offset)
        depthwise = DeformConv<pads = [1, 1, 1, 1], group = 32>(x, thin, offset)
        pointwise = DeformConv(x, point, one)
        grouped = DeformConv<pads = [1, 1, 1, 1], offset_group = 4>(x, w, four)
        mean = RoiAlign(x, boxes, images)
        largest = RoiAlign<mode = "max">(x, boxes, images)
        narrow = RoiAlign(mask, boxes, images)
        channels_last = Resize(x,, middle)
        larger = Resize(x,, up)
        pooled = MaxPool<kernel_shape = [3, 3]>(larger) }"""
    needed = set() if _has_kernel("DeformConv", 19) else {"grouped", "pointwise"}
    grafted = grafted_nodes(cli, tmp_path, graph, "--target", "onnxruntime")
    assert grafted == {"dense", "depthwise", "mean", *needed}


def test_an_even_pooling_is_left_unless_its_size_is_dynamic(tmp_path):
    model, x = torch.nn.AdaptiveAvgPool2d(2).eval(), torch.rand(1, 1, 6, 6)
    opgraft.export(model, x, path := tmp_path / "m.onnx", graft=True)
    assert op_types(path) == ["AveragePool"]
    opgraft.export(model, x, path, ({2: torch.export.Dim.DYNAMIC},), graft=True, check=False)
    assert "interpolate" in op_types(path)


class Embedded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(1, 37 * 37, 64))

    def forward(self, x):
        table = self.table.view(1, 37, 37, 64).permute(0, 3, 1, 2)
        table = functional.interpolate(table, (40, 40), mode="bicubic", antialias=True)
        return functional.interpolate(x, (40, 40), mode="bicubic") + table


def test_an_export_folds_an_op_of_constants(tmp_path):
    model, x, path = Embedded().eval(), torch.randn(1, 64, 5, 5), tmp_path / "m.onnx"
    opgraft.export(model, x, path, graft=True)
    assert op_types(path) == ["interpolate", "Add"]
    torch.testing.assert_close(run_session(plain_session(path), x), model(x), atol=1e-4, rtol=0)


def upsampler():
    return torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Upsample(scale_factor=2, mode="bicubic"))


SMALL, LARGE = torch.rand(1, 2, 4, 4), torch.rand(1, 32, 256, 256)


@pytest.mark.parametrize("example", [SMALL, LARGE], ids=["small", "large"])
def test_pytorch_keeps_small_calls_and_those_with_a_gradient(device, example):
    grafted = opgraft.graft(upsampler().to(device), example.to(device))
    [decision] = grafted.graft_report
    assert (decision.grafted, "small size" in decision.why) == (True, example is SMALL)
    assert ops_run(grafted, LARGE.to(device)) == []
    with torch.no_grad():
        assert ops_run(grafted, SMALL.to(device)) == []
        assert ops_run(grafted, LARGE.to(device)) == ["opgraft::interpolate"]


def test_a_model_with_only_small_calls_is_not_watched(monkeypatch):
    for op in loaded_ops():  # Other tests attach mappings, which always need watching.
        monkeypatch.setattr(op, "attached_calls", {})
    modes = []
    model = Lambda(lambda x: modes.append(torch._C._len_torch_function_stack()) or upsampler()(x))
    grafted = opgraft.graft(model, SMALL)
    for x in (SMALL, SMALL[..., :2], SMALL.repeat(2, 1, 1, 1)):
        grafted(x)
    assert modes[1:] == [0, 0, 1]


def test_torch_compile_follows_the_same_rules():
    compiled = torch.compile(opgraft.graft(upsampler(), SMALL), fullgraph=True, backend="eager")
    with torch.no_grad():
        for x, expected in ((SMALL, []), (LARGE, ["opgraft::interpolate"])):
            compiled(x)
            assert ops_run(compiled, x) == expected


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_takes_small_calls_too():
    model, x = upsampler().cuda(), SMALL.cuda()
    grafted, graph, results = opgraft.graft(model, x), torch.cuda.CUDAGraph(), []

    def capture():
        with torch.cuda.graph(graph):
            results.append(grafted(x))

    assert ops_run(capture) == ["opgraft::interpolate"]
    graph.replay()
    torch.testing.assert_close(results[0], model(x))
