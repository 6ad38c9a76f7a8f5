"""`export` and `compile` remove what is in the way by the cheapest means, and say which."""

import functools
import logging

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnxscript import opset20
from support import Lambda, plain_session, run_session
from torch.export import Dim
from torch.nn import functional

import opgraft
from opgraft.graph.float64_grids import remove_float64_grids
from opgraft.graph.int32_biases import dequantize_biases

X = torch.rand(2, 3, 4)


def parsed(text):
    return ir.from_proto(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]>{text}'))


def results(model, *inputs):
    return run_session(plain_session(ir.to_proto(model).SerializeToString()), *inputs)


def test_an_int32_bias_becomes_floats_and_an_int8_weight_stays():
    model = parsed("""g (float[2] x) => (float[2] y)
        <int32[2] bias = {70000, -3}, float[2] scale = {0.5, 0.25}, int8[2] weight = {1, 2}> {
        b = DequantizeLinear<axis = 0>(bias, scale)
        w = DequantizeLinear<axis = 0>(weight, scale)
        y = Sum(x, w, b) }""")
    assert len(dequantize_biases(model)) == 1
    assert set(model.graph.initializers) == {"scale", "weight"}
    assert results(model, torch.zeros(2)).tolist() == [35000.5, -0.25]


def test_a_bias_whose_scales_do_not_fit_it_stays():
    model = parsed("""g () => (float[2] y) <int32[2] bias = {7, -3}, float[2] scale = {0.5, 0.25}> {
        y = DequantizeLinear<axis = 1>(bias, scale) }""")
    assert not dequantize_biases(model)


@pytest.mark.parametrize(
    ("source", "function", "stays"),
    [
        ("Constant<value_int = 5>()", "Floor", False),
        ("Size(x)", "Cos", False),
        ("Size(x)", "Floor", True),  # In float32, it might round to another integer.
        ("ArgMax<keepdims = 0>(x)", "Sqrt", True),
    ],
)
def test_a_float64_grid_goes_unless_that_could_change_the_result(source, function, stays):
    model = parsed(f"""g (float[n] x) => (float[m] y)
        <int64 zero = {{0}}, int64 one = {{1}}, double step = {{0.3}}> {{
        count = {source}
        index = Range(zero, count, one)
        wide = Cast<to = 11>(index)
        scaled = Mul(wide, step)
        grid = {function}(scaled)
        y = Cast<to = 1>(grid) }}""")
    model = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(model)))
    assert len(remove_float64_grids(model, lambda: True)) == (not stays)
    assert any(x.dtype == ir.DataType.DOUBLE for y in model.graph for x in y.outputs) == stays
    expected = getattr(np, function.lower())(np.arange(5) * 0.3)
    x = torch.arange(6.0 if "ArgMax" in source else 5.0)
    np.testing.assert_allclose(results(model, x), expected, atol=1e-6)


class Hard(torch.nn.Module):
    def forward(self, x):
        first = torch.special.bessel_j0(x) + torch.special.bessel_j0(x + 1)
        spectrum = torch.linalg.eigvals(x[:, :, :3] + 3 * torch.eye(3))
        second = x.clone().lgamma_().cumprod(-1)
        return first, spectrum.abs().sum(-1), second, x.kthvalue(x.shape[0], -1).values


def test_one_error_names_every_call_that_does_not_export(tmp_path):
    lines = r"special_bessel_j0 at test_removal.py:\d+: .*linalg_eigvals at .*lgamma_ .*kthvalue"
    with pytest.raises(opgraft.Error, match=f"{lines}.*fallback=True") as caught:
        opgraft.export(Hard().eval(), X, tmp_path / "m.onnx")
    assert isinstance(caught.value, torch.onnx.OnnxExporterError)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_fallbacks_share_one_library_and_keep_dynamic_sizes(tmp_path, caplog):
    shapes, path = ({0: Dim("n", max=4)},), tmp_path / "m.onnx"
    with caplog.at_level(logging.WARNING, "opgraft"):
        removals = opgraft.export(Hard().eval(), X, path, shapes, fallback=True)
    assert [x.source for x in removals if x.means == "rewrite"] == ["aten::cumprod"]
    [library] = {x.library for x in removals if x.means == "fallback"}
    assert f"{library}, which needs libtorch" in caplog.text
    ops = [node.op_type for node in onnx.load(path).graph.node if node.domain]
    assert (len(ops), len(set(ops))) == (5, 4)
    x = torch.rand(4, 3, 4)
    torch.testing.assert_close(run_session(plain_session(path, library), x), Hard()(x))


@pytest.mark.slow
def test_a_call_that_exports_wrongly_falls_back_too(tmp_path):
    model, path = Lambda(lambda x: x.exp().tanh() + 1), tmp_path / "m.onnx"
    table = {torch.ops.aten.tanh.default: lambda x: opset20.Sigmoid(x)}
    [removal] = opgraft.export(model, X, path, fallback=True, custom_translation_table=table)
    assert (removal.source, removal.means) == ("aten::tanh", "fallback")
    assert "differs from PyTorch" in removal.detail
    torch.testing.assert_close(run_session(opgraft.session(path), X), model(X))


def awkward_calls(x):
    """The exporter's erfcx is 0 for large arguments, which its huge values for others hide."""
    counts, edges = torch.histogramdd(x[0, :, :2], [2, 3])
    statistics = x[0, :, 0].clone(), x[1, :, 0].clone()
    return (
        torch.special.erfcx(16 * x - 8),
        counts,
        edges[1],
        functional.batch_norm(x, *statistics, training=True),
        statistics,
        functional.cross_entropy(x[0, 0], x[0, 0].argmax()),  # ONNX Runtime names no node for it.
    )


@pytest.mark.slow
def test_wrong_elements_nested_results_and_hidden_writes_fall_back():
    x = torch.linspace(0, 1, 24).view(2, 3, 4)
    compiled = opgraft.compile(Lambda(awkward_calls), x, "onnxruntime", fallback=True)
    torch.testing.assert_close(compiled(x.flip(1)), awkward_calls(x.flip(1)))


@pytest.mark.slow
def test_random_and_uninitialised_results_are_no_differences():
    compiled = opgraft.compile(Lambda(torch.poisson), 100 * X, "onnxruntime", fallback=True)
    assert not torch.equal(compiled(100 * X), compiled(100 * X))
    model = Lambda(lambda x: torch.cat([x, torch.empty_like(x)]))
    torch.use_deterministic_algorithms(True)  # Uninitialised memory is then NaN.
    try:
        assert not opgraft.compile(model, X, "onnxruntime", fallback=True).removals
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_write_to_a_diagonal_and_a_masked_selection_need_no_fallback():
    def function(x):
        (y := x.clone()).diagonal(1, 1, 2).mul_(2)
        return y.masked_select(x > 0.5)

    torch.testing.assert_close(opgraft.compile(Lambda(function), X, "onnxruntime")(X), function(X))


def test_calls_that_the_exporter_gets_wrong_are_rewritten():
    def function(x):
        pool = functools.partial(functional.avg_pool2d, x, divisor_override=2)
        return functional.logsigmoid(-200 * x), pool(3, 2, 1, True), pool(2, 3, 0, True), pool(2)

    torch.testing.assert_close(opgraft.compile(Lambda(function), X, "onnxruntime")(X), function(X))


def test_a_shape_as_a_tensor_stays_dynamic():
    model, shapes = Lambda(lambda x: x * torch._shape_as_tensor(x)[0]), (({0: Dim("n")},),)
    compiled = opgraft.compile(model, X, "onnxruntime", dynamic_shapes=shapes, check_sizes=False)
    assert not compiled.removals
    torch.testing.assert_close(compiled(x := torch.rand(5, 3, 4)), model(x))


def test_a_type_that_onnx_lacks_is_named_with_its_call(tmp_path):
    with pytest.raises(opgraft.Error, match=r"aten::chalf.*the exporter fails on it"):
        opgraft.export(Lambda(lambda x: torch.view_as_real(x.chalf())), X, tmp_path / "m.onnx")


def sample_volume(x):
    return functional.grid_sample(x, x[..., :3], align_corners=False)


@pytest.mark.slow
def test_a_bundled_op_comes_before_a_fallback_and_only_where_it_is_needed(tmp_path):
    model, path = Lambda(lambda x: functional.silu(sample_volume(x))), tmp_path / "m.onnx"
    [removal] = opgraft.export(model, X[None, None], path, target="tensorrt:8.6", fallback=True)
    assert removal.means == "bundled op"
    plugins = [x for x in onnx.load(path).graph.node if not onnx.defs.has(x.op_type)]
    assert [node.op_type for node in plugins] == ["grid_sample"]


def test_what_stays_in_the_way_is_named_with_the_reason(tmp_path, caplog):
    model, shapes = Lambda(lambda x: torch.fft.rfft(x).abs()), (({2: Dim("n")},),)
    options = {"target": "tensorrt:10.3", "check": False}
    assert opgraft.export(model, X, tmp_path / "m.onnx", shapes, **options) == []
    assert "aten::fft_rfft: TensorRT 10.3 does not take its node DFT" in caplog.text
    assert "a dynamic length whose max= is up to 4096; fallback=True" in caplog.text


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)

    def forward(self, unused, batch):
        if functional.silu(batch["x"]).sum() > -1e9:
            return {"y": self.linear(batch["x"]), "none": None}
        return {"y": -batch["x"], "none": None}


@pytest.mark.slow
def test_the_legacy_exporter_takes_over_and_names_what_it_froze():
    model, options = Branching().eval(), {"dynamic_shapes": (None, {"x": {0: Dim("n")}})}
    fast = opgraft.compile(
        model, (X + 1, {"x": X}), "onnxruntime", graft={"ops": ["silu"]}, **options
    )
    assert [each.means for each in fast.removals] == ["legacy exporter"]
    assert "keeps the example's branch or number at test_removal.py:" in fast.description
    batch = {"x": torch.rand(5, 3, 4)}
    torch.testing.assert_close(fast(X, batch), model(X, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.sort().values if x.sum() > 0 else x, X),  # The same values, in another order.
        (lambda x: x.argmax(-1) if x.any() else x.sum(-1) + 1, torch.tensor([[1, 5]])),
        (lambda x: x * [2, 3][int(x.abs().argmax())], torch.tensor([1.0, 5.0])),
    ],
)
def test_a_trace_that_misses_a_branch_is_refused(function, x):
    with pytest.raises(opgraft.Error, match=r"file is wrong: on the .*test_removal\.py:"):
        opgraft.compile(Lambda(function), x, "onnxruntime")


def test_a_compiled_module_returns_complex_tensors_as_such():
    fast = opgraft.compile(Lambda(lambda x: (x, torch.fft.rfft(x))), X, "onnxruntime")
    assert fast.removals == []  # ONNX Runtime has the node DFT.
    torch.testing.assert_close(fast(X), (X, torch.fft.rfft(X)))


def test_a_failure_of_the_legacy_exporter_prints_no_graph(capfd, tmp_path):
    model = Lambda(lambda x: x.digamma() if x.sum() > 0 else x)
    with pytest.raises(opgraft.Error, match="so does the legacy exporter"):
        opgraft.export(model, torch.rand(3), tmp_path / "m.onnx")
    assert "graph(%" not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_bundled_op_comes_before_the_legacy_exporter():
    ops = pytest.importorskip("torchvision.ops")

    def function(boxes, scores):
        good = scores > 0.3
        return ops.batched_nms(boxes[good], scores[good], scores[good] * 0, 0.5)

    boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]]), X[0, :, 0] + 1
    fast = opgraft.compile(Lambda(function), (boxes, scores), "onnxruntime")
    assert {each.means for each in fast.removals} == {"bundled op"}
    for each in (scores.flip(0), -scores):
        torch.testing.assert_close(fast(boxes, each), function(boxes, each))
