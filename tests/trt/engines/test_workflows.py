"""The usual ways to a plugin, from end to end. tests/plugin has torch2trt's."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    EXAMPLES,
    ROOT,
    Lambda,
    engine_of,
    node_model,
    run_python,
    tensorrt_target,
    tensorrt_version,
)
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error
from opgraft.pytorch.engine_module import EngineModule

pytestmark = pytest.mark.tensorrt
FLOAT16 = 10


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, errors="replace", timeout=600, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


def test_a_function_with_a_symbolic_named_silu(cli, tmp_path):
    class SiLU(torch.autograd.Function):
        symbolic = staticmethod(lambda graph, x: graph.op("SiLU", x))
        forward = staticmethod(lambda ctx, x: x * torch.sigmoid(x))

    model, args = (
        Lambda(lambda a, b: b + SiLU.apply(a)),
        (torch.randn(1, 3, 3, 3), torch.randn(1, 1, 3, 3)),
    )
    fallback = torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK
    path, engine = tmp_path / "m.onnx", tmp_path / "m.engine"
    torch.onnx.export(
        model, args, path, opset_version=12, operator_export_type=fallback, dynamo=False
    )
    status, result, error = cli("engine", path, "-o", engine, "--library", EXAMPLES / "silu.cu")
    assert (status, result.get("ops")) == (0, {"SiLU": "libsilu.so"}), error
    torch.testing.assert_close(EngineModule.load(engine, trusted=True)(*args), model(*args))


@pytest.fixture
def grid_sampler(cli, tmp_path):
    """A GridSampler node in fp16 with dynamic shapes, grafted."""
    inputs = {"x": (FLOAT16, ["n", 3, "h", "w"]), "grid": (FLOAT16, ["n", "p", "q", 2])}
    attributes = {"interpolation_mode": 0, "padding_mode": 1, "align_corners": 1}
    path = node_model(
        tmp_path / "m.onnx", "GridSampler", "", inputs, {"y": (FLOAT16, None)}, 10, **attributes
    )
    assert cli("graft", path, "-o", path)[0] == 0
    return path


def sampled(n, h, w, p, q):
    x, grid = torch.randn(n, 3, h, w).half(), (torch.rand(n, p, q, 2) * 2.4 - 1.2).half()
    return x, grid, functional.grid_sample(x.double(), grid.double(), "bilinear", "border", True)


def test_grid_sampler_from_python(cli, grid_sampler, tmp_path):
    shapes = {
        "min": "x:1x3x2x2,grid:1x1x1x2",
        "opt": "x:2x3x8x8,grid:2x4x4x2",
        "max": "x:4x3x33x47,grid:4x9x9x2",
    }
    flags = [f"--{point}Shapes={text}" for point, text in shapes.items()]
    status, result, error = cli("engine", grid_sampler, "-o", tmp_path / "m.engine", *flags)
    assert (status, result["findings"][0]["status"]) == (0, "passed"), error
    engine = EngineModule.load(tmp_path / "m.engine", trusted=True)
    for extents in ((4, 33, 47, 9, 9), (1, 2, 2, 1, 1), (3, 7, 5, 2, 8)):
        x, grid, expected = sampled(*extents)
        assert (y := engine(x, grid)).dtype == torch.float16
        assert relative_error(y, expected) < 1e-3


def test_grid_sampler_from_cpp(cli, grid_sampler, tmp_path):
    if not (sdk := os.environ.get("OPGRAFT_TENSORRT_SDK")):
        pytest.skip("needs TensorRT's headers and libraries in OPGRAFT_TENSORRT_SDK")
    options = ["EXAMPLES=ON", "CUDA=OFF", "BUNDLED_OPS=OFF", f"TENSORRT_SDK={sdk}"]
    run("cmake", "-S", ROOT, "-B", tmp_path / "b", *(f"-DOPGRAFT_{each}" for each in options))
    run("cmake", "--build", tmp_path / "b", "--target", "engine_from_onnx")
    path = tmp_path / "p.onnx"
    assert cli("prepare", grid_sampler, "-o", path, "--target", tensorrt_target())[0] == 0
    for extent in (3, 11):
        x, grid, expected = sampled(*[extent] * 5)
        x.numpy().tofile(tmp_path / "0.bin")
        grid.numpy().tofile(tmp_path / "1.bin")
        run(
            tmp_path / "b/examples/cpp/engine_from_onnx",
            path,
            opgraft.library_path(),
            str(extent),
            tmp_path,
        )
        found = np.fromfile(tmp_path / "out0.bin", np.float16, expected.numel())
        assert relative_error(found, expected.flatten()) < 1e-3


def test_a_plugin_with_weights_after_reloading(samples, tmp_path):
    table, index = torch.randn(5000), torch.randint(5000, (7, 9))
    engine_of(lambda index: samples.lookup(index, table=table.tolist()), index).save(
        tmp_path / "m.engine"
    )
    np.save(tmp_path / "index.npy", index)
    words = [
        "run",
        tmp_path / "m.engine",
        tmp_path / "index.npy",
        "-o",
        tmp_path / "y.npy",
        "--trusted",
    ]
    words += ["--library", samples.path] if tensorrt_version() == (8, 5) else []
    run_python("import sys, opgraft.cli; sys.exit(opgraft.cli.main(sys.argv[1:]))", *words)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), table[index])


def test_the_printed_trtexec_command_keeps_coordinates_in_fp32(cli, tmp_path):
    if not shutil.which("trtexec"):
        pytest.skip("needs trtexec")

    def function(x, grid):
        warped = ops.grid_sample(x, grid * 0.5 + 0.125)
        return ops.interpolate(warped, (2, x.shape[3] // 2), mode="nearest")

    centres = [(torch.arange(n) * 2 + 1) / n - 1 for n in (3840, 2)]
    grid = (torch.stack(torch.meshgrid(*centres, indexing="xy"), -1)[None] - 0.125) * 2
    x = torch.randn(1, 8, 2, 3840).half()
    opgraft.export(Lambda(function), (x, grid), path := tmp_path / "m.onnx")
    result = cli("prepare", path, "-o", tmp_path / "p.onnx", "--target", tensorrt_target())[1]
    for library in map(Path, result["libraries"]):
        shutil.copy(library, tmp_path)
    # The model needs neither library, and a machine may lack them.
    lighter = ["--tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN"] * (tensorrt_version().major == 8)
    run(*shlex.split(result["command"]), *lighter, cwd=tmp_path)
    engine = EngineModule.load(tmp_path / "p.engine", result["libraries"])
    assert relative_error(engine(x, grid), x[..., ::2]) < 1e-3
