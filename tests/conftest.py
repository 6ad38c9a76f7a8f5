import json
import logging
import os
import runpy
import tempfile

import pytest
import torch
from sample_ops import load_samples
from support import EXAMPLES, Launcher

from opgraft.base.jit.toolchain import find_nvcc
from opgraft.base.op import define, loaded_ops
from opgraft.cli import main
from opgraft.pytorch.exporter_registry import registry_reused
from opgraft.runtimes import ort
from opgraft.runtimes.trt.package import load_package


def pytest_configure(config):
    # Workers inherit the variable, so that they share one cache and build each source once.
    if "OPGRAFT_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="opgraft-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["OPGRAFT_CACHE_DIR"] = cache.name
    torch.set_num_threads(2)  # Enough to use the pools, without workers crowding each other.
    # pytest adds its handler to each logger that does not propagate. With a handler on this one,
    # PyTorch prints every graph and stack that it traces.
    traces = logging.getLogger("torch.__trace")
    traces.handlers, traces.propagate = [], True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("nvcc") and not find_nvcc():
        pytest.skip("needs nvcc")
    if item.get_closest_marker("ort_cuda") and not (ort.has_cuda() and torch.cuda.is_available()):
        pytest.skip("needs a GPU and onnxruntime-gpu")
    if item.get_closest_marker("tensorrt"):
        if not load_package("tensorrt"):
            pytest.skip("needs the full TensorRT")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_exports():
    """Tests that call `torch.onnx.export` themselves save the time that `opgraft.export` does."""
    with registry_reused():
        yield


@pytest.fixture(autouse=True)
def ops_restored():
    """A test may load another build under a name that later tests use."""
    before = [(op.schema, op.library_path) for op in loaded_ops()]
    yield
    for schema, library_path in before:
        define(schema, library_path)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("graph", marks=pytest.mark.gpu),
    ]
)
def launch(request):
    """Calls a function on the CPU, on a GPU, or captured in a CUDA graph from its first call."""
    return Launcher(request.param)


@pytest.fixture(scope="session")
def samples():
    """Ops that between them have every feature."""
    return load_samples()


@pytest.fixture(scope="session")
def masked_pool():
    return runpy.run_path(EXAMPLES / "masked_pool.py")["library"].masked_pool


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """For what is built once for all workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture
def cli(capsys):
    """Runs the command, and gives its status, its JSON and its standard error."""

    def run(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        captured = capsys.readouterr()
        return status, json.loads(captured.out), captured.err

    return run
