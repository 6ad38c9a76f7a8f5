"""ONNX's own nodes, grafted: its backend cases, and the forms that those lack."""

import importlib
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.backend.test.case import node as backend
from onnx.reference import ReferenceEvaluator
from packaging.version import Version
from support import op_types, plain_session, run_session, text_model

import opgraft
from opgraft import ops

OPS = {
    "DeformConv": "deform_conv2d",
    "NonMaxSuppression": "detection_nms",
    "RoiAlign": "roi_align",
    "GridSample": "grid_sample",
    "Resize": "interpolate",
    "Swish": "silu",
}
HAS_CASES = Version(onnx.__version__) >= Version("1.24")
needs_cases = pytest.mark.skipif(not HAS_CASES, reason="needs onnx 1.24")
for op_type in OPS if HAS_CASES else ():
    importlib.import_module(f"{backend.__name__}.{op_type.lower()}")  # That makes the cases.
CASES = [x for x in backend._NodeTestCases if x.model.graph.node[0].op_type in OPS]
CASES = [x for x in CASES if len(x.model.graph.node) == 1]
LEFT_ALONE = ("tf_crop_and_resize", "not_larger", "not_smaller")


@needs_cases
def test_the_backend_cases_are_found():
    kinds = [case.model.graph.node[0].op_type for case in CASES]
    least = {"GridSample": 18, "Resize": 39, "DeformConv": 4, "RoiAlign": 3, "NonMaxSuppression": 9}
    assert all(kinds.count(op_type) >= least.get(op_type, 1) for op_type in OPS)


@needs_cases
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_backend_case(cli, tmp_path, case):
    model, path = onnx.ModelProto(), tmp_path / "model.onnx"
    model.CopyFrom(case.model)
    [(inputs, [expected])], op_type = case.data_sets, model.graph.node[0].op_type
    # Scales and thresholds are inputs here, and constants in real models.
    variables = {"Resize": 1, "NonMaxSuppression": 2}.get(op_type, len(inputs))
    for array in reversed(inputs[variables:]):
        name = model.graph.input.pop().name
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    inputs = inputs[:variables]
    onnx.save(model, path)

    [decision] = cli("graft", path, "-o", path, "--ops", "all")[1]["nodes"]
    if any(form in case.name for form in LEFT_ALONE):
        assert (decision["grafted"], op_types(path)) == (False, ["Resize"])
        return
    assert [x for x in op_types(path) if x in (op_type, OPS[op_type])] == [OPS[op_type]], decision[
        "why"
    ]
    onnx.checker.check_model(path, full_check=True)
    found = run_session(opgraft.session(path), *map(torch.tensor, inputs))
    np.testing.assert_allclose(found, expected, rtol=case.rtol, atol=1e-4)


@pytest.mark.parametrize(("opset", "mode"), [(16, "bilinear"), (20, "linear")])
def test_grid_sample_in_both_spellings(cli, tmp_path, opset, mode):
    graph = f"""g (float[1,1,1,2] x, float[1,1,1,2] grid) => (float[1,1,1,1] y) {{
        y = GridSample<mode = "{mode}">(x, grid) }}"""
    path = text_model(tmp_path / "m.onnx", graph, opset)
    cli("graft", path, "-o", path, "--target", "onnxruntime")
    assert op_types(path) == ["grid_sample"]
    x, grid = torch.tensor([[[[0.0, 10]]]]), torch.zeros(1, 1, 1, 2)
    assert run_session(plain_session(path, opgraft.library_path()), x, grid).item() == 5


def resize(attributes="", inputs="x,, scales", scales="1, 1, 2, 2", x="float[n, 2, h, w]"):
    return f"""g ({x} x, float[4] given) => ({x.partition("[")[0]}[?, ?, ?, ?] y)
        <float[4] scales = {{{scales}}}> {{ y = Resize{attributes}({inputs}) }}"""


def grid_sample(attributes="", x="float[1, 1, 2, 2]"):
    return f"g ({x} x, {x} grid) => ({x} y) {{ y = GridSample{attributes}(x, grid) }}"


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        (resize(inputs="x,, given"), "its scales are known only at run time"),
        (resize(scales="1, 1, 1, 0.7"), "runtimes differ on the size that its scale 0.7 gives"),
        (resize(x="uint8[n, 2, h, w]"), "x must be float32, float16 or bfloat16, got uint8"),
        (resize('<mode = "lanczos">'), "got 'lanczos'"),
        (resize("<mode = 1>"), "its mode must be str"),
        (resize(scales="2, 2, 2, 2"), "it resizes more than three axes"),
        (grid_sample('<mode = "area">'), 'got "area"'),
        (grid_sample(x="double[1, 1, 2, 2]"), "got float64"),
        ("g (float[2] x) => (float[2] y) { y = Swish<alpha = 2.0>(x) }", "its alpha is not 1"),
    ],
)
def test_a_form_that_is_not_reproduced_stays(cli, tmp_path, graph, why):
    path = text_model(tmp_path / "m.onnx", graph, 24)
    status, result, _ = cli("graft", path, "-o", tmp_path / "out.onnx", "--ops", "all")
    [decision] = result["nodes"]
    assert (status, decision["grafted"]) == (0, False)
    assert why in decision["why"]
    assert onnx.load(tmp_path / "out.onnx") == ir.to_proto(ir.load(path))


def test_resizes_along_any_axes_equal_onnxs_reference(cli, tmp_path):
    draw = random.Random(0)
    for _ in range(40):
        shape = [draw.randint(2, 5) for _ in range(draw.randint(1, 4))]
        axes = draw.sample(range(len(shape)), draw.randint(1, min(3, len(shape))))
        by_size = draw.random() < 0.5
        target = [draw.choice([2, 4, 8] if by_size else [0.5, 2.0, 1.5]) for _ in axes]
        graph = f"""g (float{shape} x) => (float[{",".join("?" * len(shape))}] y)
            <{"int64" if by_size else "float"}[{len(axes)}] to = {{{str(target)[1:-1]}}}> {{
            y = Resize<mode = "{draw.choice(["linear", "cubic"])}", axes = {axes},
                       antialias = {draw.randint(0, 1)}>(x,,{"," * by_size} to) }}"""
        path, x = text_model(tmp_path / "m.onnx", graph), torch.randn(shape)
        [expected] = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x.numpy()})
        cli("graft", path, "-o", path, "--ops", "interpolate")
        assert "Resize" not in op_types(path), graph
        # ONNX Runtime would move the Transposes, and then refuse the cubic Resize it has made.
        for session in (opgraft.session(path), plain_session(path, optimized=False)):
            np.testing.assert_allclose(run_session(session, x), expected, atol=2e-5, err_msg=graph)


@pytest.mark.parametrize("opset", [10, 11, 13, 18])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_exported_resizes_with_dynamic_sizes(cli, tmp_path, opset, mode):
    class Model(torch.nn.Module):
        def forward(self, x):
            x = torch.nn.functional.interpolate(x, scale_factor=2, mode=mode)
            size = (x.shape[2] + 3, 7)
            return x if opset == 10 else torch.nn.functional.interpolate(x, size, mode="bicubic")

    path, names = tmp_path / "m.onnx", {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}
    torch.onnx.export(
        Model(), torch.ones(1, 2, 4, 4), path, opset_version=opset, dynamo=False, **names
    )
    x = torch.randn(3, 2, 5, 9)
    expected = run_session(plain_session(path), x)
    cli("graft", path, "-o", path, "--target", "onnxruntime")
    assert "Resize" not in op_types(path)
    session = plain_session(path, ops.interpolate.library_path)
    torch.testing.assert_close(run_session(session, x), expected)


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ([], {"custom", "swish", "linear", "volume", "smooth"}),
        (["--target", "onnxruntime"], {"custom", "linear", "near", "volume", "smooth", "plain"}),
        (["--ops", "silu"], {"custom", "swish", "fused", "gated"}),
    ],
)
def test_what_each_target_takes(cli, tmp_path, options, taken):
    graph = """g (float[1,2,2,2] x, float[1,2,2,2,3] v) => (
        float custom, float swish, float fused, float gated, float linear, float near,
        float volume, float smooth, float plain) <int64[4] to = {1, 2, 3, 3}> {
        custom = SiLU(x)
        swish = Swish(x)
        convolved = Conv(x, x)
        fused = Swish(convolved)
        gate = Sigmoid(convolved)
        gated = Mul(gate, convolved)
        linear = GridSample<mode = "linear">(x, x)
        near = GridSample<mode = "nearest">(x, x)
        volume = GridSample<mode = "nearest">(v, v)
        smooth = Resize<mode = "cubic", antialias = 1>(x,,, to)
        plain = Resize<mode = "linear">(x,,, to)
    }""".replace("float ", "float[] ")
    path = text_model(tmp_path / "m.onnx", graph, 24)
    nodes = cli("graft", path, "-o", path, *options)[1]["nodes"]
    assert {node["where"] for node in nodes if node["grafted"]} == taken
    assert len(nodes) == 9
    assert all(node["why"] for node in nodes)
