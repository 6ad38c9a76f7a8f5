import os
import tempfile

import pytest
import torch


def pytest_configure(config):
    # Workers inherit the variable, so that they share one cache and build each source once.
    if "OPGRAFT_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="opgraft-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["OPGRAFT_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
    from support import Launcher

    return Launcher(request.param)


@pytest.fixture(scope="session")
def samples():
    """Ops that between them have every feature."""
    from sample_ops import load_samples

    return load_samples()
