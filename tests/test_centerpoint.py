"""examples/centerpoint.py, which compares its results with PyTorch's, and exits if they differ."""

import re
import runpy

import pytest
from support import EXAMPLES

pytestmark = pytest.mark.slow


def run(capsys, *arguments):
    runpy.run_path(EXAMPLES / "centerpoint.py")["main"](["--small", *arguments])
    printed = capsys.readouterr().out
    frames = re.findall(r"(\d+) sites: +(\d+) boxes, (\d+) of PyTorch's", printed)
    assert len({sites for sites, *_ in frames}) == 5
    assert int(frames[0][1]) > 50
    return printed


def test_on_onnx_runtime(capsys):
    run(capsys, "--backend", "onnxruntime")


@pytest.mark.tensorrt
def test_one_engine_and_one_graph_serve_all_frames(capsys):
    printed = run(capsys, "--backend", "tensorrt", "--fp16", "--optimization-level", "0")
    assert "CUDA graphs: 1\n" in printed
