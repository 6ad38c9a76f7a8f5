"""An int8 op between Q and DQ nodes, and nodes that a quantiser has moved to trt.plugins."""

import runpy

import numpy as np
import onnx
import pytest
import torch
from support import EXAMPLES, HAS_OLD_RUNTIME, op_types, run_session

import opgraft
from opgraft.graph.files import load_model
from opgraft.pytorch.engine_module import EngineModule


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLES / "int8_add.py")


@pytest.fixture(scope="module")
def exported(example, tmp_path_factory):
    """A file, inputs for it and their result."""
    args = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)).unbind()
    model, path = example["Residual"](*args).eval(), tmp_path_factory.mktemp("int8") / "m.onnx"
    opgraft.export(model, args, path)
    assert op_types(path) == ["QuantizeLinear", "QuantizeLinear", "int8_add", "DequantizeLinear"]
    return path, args, model(*args)


@pytest.fixture(params=["whole", "stripped"])
def moved(request, exported, tmp_path):
    """As ModelOpt leaves the file. A tool on the way may also have dropped all that it can."""
    model = onnx.load(exported[0])
    model.graph.node[2].domain = "trt.plugins"
    model.opset_import.add(domain="trt.plugins", version=1)
    if request.param == "stripped":
        model.ClearField("functions")
        model.ClearField("metadata_props")
        model.opset_import.remove(next(x for x in model.opset_import if x.domain == "demo"))
    onnx.save(model, path := tmp_path / "moved.onnx")
    return path


@pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("tensorrt", marks=pytest.mark.tensorrt)]
)
def test_the_example_gives_pytorchs_result(example, backend):
    # A runtime may divide by the scale where PyTorch multiplies by its inverse.
    assert example["main"](backend) <= 1.001


def test_the_op_passes_verify(example):
    values = torch.arange(-128, 128, dtype=torch.int8)
    every_pair = tuple(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    scales = {"a_scale": 0.031, "b_scale": 0.017, "y_scale": 0.04}
    assert opgraft.verify(example["library"].int8_add, inputs=every_pair, attributes=scales).passed


def test_a_moved_node_runs_in_a_session(exported, moved):
    _, args, expected = exported
    torch.testing.assert_close(run_session(opgraft.session(moved), *args), expected)


@pytest.mark.slow
def test_a_moved_node_passes_doctor_and_is_prepared(cli, example, moved, tmp_path):
    status, result, _ = cli("doctor", moved, "--library", example["library"].path)
    assert status == 0
    assert [(x["op"], x["cause"]) for x in result["nodes"]] == [("demo::int8_add", None)]

    prepared = tmp_path / "prepared.onnx"
    status, result, _ = cli("prepare", moved, "-o", prepared, "--target", "tensorrt:8.6")
    assert "--int8" in result["command"].split()
    [node] = (node for node in load_model(prepared).graph if node.op_type == "int8_add")
    assert (node.domain, node.attributes["tensorrt8_types"].value) == ("trt.plugins", (3, 3, 3))


@pytest.mark.parametrize("moved", ["whole"], indirect=True)
def test_a_moved_node_is_verified_and_lowered_by_its_body(cli, exported, moved):
    _, args, expected = exported
    report = opgraft.verify(moved)
    assert [(x.name, x.status) for x in report.checks if x.kind == "kernel"] == [
        ("demo::int8_add", "passed")
    ]
    assert cli("lower", moved, "-o", moved)[0] == 0
    assert "int8_add" not in op_types(moved)
    torch.testing.assert_close(run_session(opgraft.session(moved), *args), expected)


def test_another_projects_plugin_stays_in_its_domain(moved):
    model = onnx.load(moved)
    model.graph.node[2].op_type = "EfficientNMS_TRT"
    onnx.save(model, moved)
    assert load_model(moved).graph[2].domain == "trt.plugins"


@pytest.mark.tensorrt
def test_a_moved_node_runs_in_an_engine(cli, exported, moved, tmp_path):
    _, args, expected = exported
    engine = tmp_path / "m.engine"
    status, result, error = cli("engine", moved, "-o", engine, "--builderOptimizationLevel", 0)
    assert status == 0, (result, error)
    torch.testing.assert_close(EngineModule.load(engine, trusted=True)(*args), expected)


@pytest.mark.skipif(HAS_OLD_RUNTIME, reason="it cannot subtract int8")
@pytest.mark.parametrize(("steps", "passes"), [(1, True), (2, False)])
def test_a_kernel_may_be_one_step_from_its_body(exported, tmp_path, steps, passes):
    """The body is changed so that its first element is off."""
    model = onnx.load(exported[0])
    [body] = model.functions
    shift = onnx.numpy_helper.from_array(np.int8([steps] + [0] * 7))
    body.node.append(onnx.helper.make_node("Constant", [], ["shift"], value=shift))
    body.node.append(onnx.helper.make_node("Sub", [body.output[0], "shift"], ["shifted"]))
    body.output[0] = "shifted"
    onnx.save(model, path := tmp_path / "m.onnx")
    assert opgraft.verify(path).passed == passes
