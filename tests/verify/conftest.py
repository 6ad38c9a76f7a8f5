import runpy
from pathlib import Path

import pytest
import torch


@pytest.fixture
def one_thread():
    """For the verifier's many small calls, which wait for the pool when the machine is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def planted_ops():
    return runpy.run_path(Path(__file__).with_name("planted_ops.py"))["library"]
