"""The installed package, as other projects and slim environments use it."""

import subprocess

import numpy as np
import pytest
from support import EXAMPLES, ROOT, op_types, run_python, tensorrt_file, text_model

import opgraft


@pytest.mark.parametrize(("major", "slot"), [(10, 14), (11, 10)])
def test_a_cmake_project_links_its_library_with_as_needed(tmp_path, major, slot):
    settings = {
        "opgraft_DIR": opgraft.cmake_dir(),
        "TENSORRT_LIBRARY": tensorrt_file(f"libnvinfer_lean.so.{major}"),
        "GET_CREATOR_SLOT": slot,
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", ROOT / "tests/consumer", "-B", tmp_path, *defines], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    for program in ("gamma_first", "tensorrt_first"):
        assert subprocess.run([tmp_path / program]).returncode == 0


@pytest.mark.slow
def test_a_library_of_chosen_ops(cli, tmp_path):
    words = ["build", EXAMPLES / "gamma.cu", "-o", tmp_path / "libfew.so", "--cpu-only", "--ops"]
    assert set(cli(*words, "silu,bev_pool")[1]["ops"]) == {
        "demo::gamma",
        "opgraft::bev_pool",
        "opgraft::silu",
    }
    assert (tmp_path / "libfew.so").stat().st_size < opgraft.library_path().stat().st_size / 2
    status, _, error = cli(*words, "resize")
    assert (status, "grid_sample, interpolate" in error) == (2, True)


@pytest.mark.parametrize(("op", "wanted"), [("deform_conv2d", "90a"), ("silu", "90")])
def test_only_the_convolution_is_built_for_hoppers_own_instructions(cli, monkeypatch, op, wanted):
    def stop(_, architectures, **options):
        raise opgraft.Error(" ".join(architectures))

    monkeypatch.setattr("opgraft.cli.build.build", stop)
    error = cli("build", "--ops", op, "--arch", "80,90", "-o", "libfew.so")[2]
    assert error.split()[-2:] == ["80", wanted]


def test_without_torch(tmp_path):
    graph = """g (float[1, 1, 1, 2] x) => (float[1, 1, 1, 4] y) <float[4] s = {1, 1, 1, 2}> {
        y = Resize <mode = "linear"> (x, , s) }"""
    text_model(tmp_path / "m.onnx", graph)
    np.save(tmp_path / "x.npy", np.float32([[[[0, 1]]]]))
    code = """
        import os, sys
        sys.modules["torch"] = None
        from opgraft.cli import main
        os.chdir(sys.argv[1])
        assert main(["build", sys.argv[2], "-o", "libgamma.so", "--cpu-only"]) == 0
        assert main("graft m.onnx -o m.onnx --ops all".split()) == 0
        assert main("fold m.onnx -o m.onnx".split()) == 0
        assert main("lower m.onnx -o lowered.onnx".split()) == 0
        assert main("run m.onnx x.npy -o y.npz".split()) == 0
    """
    run_python(code, tmp_path, EXAMPLES / "gamma.cu")
    assert op_types(tmp_path / "m.onnx") == ["interpolate"]
    assert np.load(tmp_path / "y.npz")["y"].ravel().tolist() == [0, 0.25, 0.75, 1]
