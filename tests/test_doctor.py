"""opgraft doctor and opgraft selftest."""

import shutil

import pytest
import torch
from onnx import TensorProto
from support import EXAMPLES, node_model, run_python, tensorrt_file

import opgraft
from opgraft import ops
from opgraft.graph.diagnosis import can_run, diagnose
from opgraft.graph.files import load_model
from opgraft.runtimes.trt.package import load_package
from opgraft.tools.selftest import selftest

FLOAT = TensorProto.FLOAT


def model(path, name="grid_sample", domain="opgraft", x=(FLOAT, [1, 1, 2, 2]), **attributes):
    inputs = {"x": x, "grid": (FLOAT, [1, 1, 1, 2])}
    return node_model(path / "m.onnx", name, domain, inputs, {"y": (FLOAT, None)}, **attributes)


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ({}, None, "libopgraft_ops.so"),
        ({"domain": "trt.plugins", "plugin_namespace": "opgraft"}, None, "libopgraft_ops.so"),
        ({"name": "GridSample_"}, "name", "did you mean grid_sample?"),
        ({"plugin_version": "3"}, "version", 'set plugin_version to "1"'),
        ({"plugin_version": 1}, "version", "a version that is not a number"),
        ({"domain": "mine"}, "namespace", "grid_sample lives in 'opgraft', not in 'mine'"),
        ({"plugin_namespace": ""}, "namespace", "set plugin_namespace to 'opgraft'"),
        ({"name": "warp", "domain": "acme"}, "no library", "--library"),
        ({"mode": "cubic"}, "attribute", 'got "cubic"'),
        ({"padding": "border"}, "attribute", "would ignore 'padding'"),
        ({"x": (TensorProto.DOUBLE, [1, 1, 2, 2])}, "type", "got float64"),
        ({"x": (FLOAT, [2, 2])}, "shape", "got x [2, 2]"),
    ],
)
def test_each_fault_has_its_own_diagnosis(tmp_path, change, cause, words):
    [found] = diagnose(load_model(model(tmp_path, **change)))
    assert found.cause == cause
    assert words in f"{found.detail} {found.fix}"


def test_no_code_for_this_gpu(tmp_path, cli):
    status, result, _ = cli("doctor", model(tmp_path), "--arch", 61)
    assert status == 1
    assert (result["nodes"][0]["cause"], result["nodes"][0]["fix"]) == (
        "no code for this GPU",
        "rebuild it with --arch 61",
    )
    assert [can_run([80, 90], each) for each in (75, 87, 90, 120)] == [False, True, True, True]
    assert not can_run([80, 120], 90)


def test_a_strangers_plugin_is_found_in_the_live_registry(tmp_path, cli):
    path = model(tmp_path, "ROIAlign_TRT", "", plugin_version="2")
    tensorrt_file("libnvinfer_lean.so.11")
    status, result, _ = cli(
        "doctor", path, "--library", tensorrt_file("libnvinfer_vc_plugin.so.11")
    )
    assert status == 0
    assert "a plugin in TensorRT lean" in result["nodes"][0]["detail"]
    assert result["machine"]["opgraft"] == opgraft.__version__
    assert result["machine"]["torch"] == torch.__version__.partition("+")[0]


@pytest.mark.slow
def test_the_install_moved_to_another_folder(tmp_path):
    tensorrt_file("libnvinfer_lean.so.10")
    for folder in opgraft.__path__:
        shutil.copytree(folder, tmp_path / "moved/opgraft", dirs_exist_ok=True)
    code = """
        import sys
        sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each).lower()]
        sys.path.insert(0, sys.argv[1])
        import opgraft.cli
        assert str(opgraft.library_path()).startswith(sys.argv[1])
        sys.exit(opgraft.cli.main(["doctor", sys.argv[2]]))
    """
    output = run_python(code, tmp_path / "moved", model(tmp_path)).stdout
    assert "TensorRT lean 10.16 registry" in output
    assert "'the_node': ok" in output


def test_selftest_runs_what_is_here_and_lists_the_rest(cli):
    status, result, _ = cli("selftest", "--library", EXAMPLES / "gamma.cu")
    assert status == 0, [each for each in result["findings"] if each["status"] == "failed"]
    for subject in ("opgraft::silu", "opgraft::grid_sample", "opgraft::interpolate", "demo::gamma"):
        statuses = {
            each["check"]: each["status"]
            for each in result["findings"]
            if each["subject"] == subject
        }
        assert statuses["PyTorch CPU"] == statuses["ONNX Runtime CPU"] == "passed"
        on_gpu = "passed" if torch.cuda.is_available() else "not run"
        assert statuses["PyTorch CUDA"] == statuses["plugin host"] == on_gpu
        in_engine = on_gpu if load_package("tensorrt") else "not run"
        assert {
            statuses[name]
            for name in ("TensorRT engine", "embedded library", "reload without PyTorch")
        } == {in_engine}


@pytest.mark.slow
def test_selftest_fails_where_kernel_and_reference_differ(monkeypatch):
    monkeypatch.setattr(ops.silu, "reference", torch.relu)
    failed = {each.check: each.detail for each in selftest([ops.silu]) if each.status == "failed"}
    assert {"PyTorch CPU", "ONNX Runtime CPU"} <= failed.keys()
    assert "y differs from the reference" in failed["PyTorch CPU"]
