import runpy
from unittest import mock

import pytest
from support import EXAMPLES

from opgraft.torch2trt.converters import CONVERTERS


@pytest.fixture(autouse=True)
def own_converters():
    with mock.patch.dict(CONVERTERS, clear=True):
        yield


@pytest.fixture(autouse=True)
def on_onnx_runtime(request, monkeypatch):
    """Most of these tests look into the converted ONNX file, which an engine does not keep."""
    if not request.node.get_closest_marker("tensorrt"):
        monkeypatch.setattr("opgraft.pytorch.compile.why_not_tensorrt", lambda: "it is turned off")


@pytest.fixture
def resize(own_converters):
    """The example's plugin, with its converter in force."""
    return runpy.run_path(EXAMPLES / "aten_plugin.py")["resize"]
