import runpy
from unittest import mock

import pytest
from support import EXAMPLES

from opgraft.torch2trt.converters import CONVERTERS


@pytest.fixture(autouse=True)
def own_converters():
    with mock.patch.dict(CONVERTERS, clear=True):
        yield


@pytest.fixture
def resize(own_converters):
    """The example's plugin, with its converter in force."""
    return runpy.run_path(EXAMPLES / "aten_plugin.py")["resize"]
