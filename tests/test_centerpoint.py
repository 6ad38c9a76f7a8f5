"""examples/centerpoint.py, which compares its results with PyTorch's, and exits if they differ."""

import re
import runpy

import pytest
import torch
from support import EXAMPLES


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLES / "centerpoint.py")


def run(example, capsys, *arguments):
    example["main"](["--small", *arguments])
    printed = capsys.readouterr().out
    rows = re.findall(r"(\d+) sites: +\d+ boxes, (\d+) of PyTorch's (\d+)", printed)
    sites, matches, boxes = torch.tensor([list(map(int, row)) for row in rows]).T
    assert len(sites.unique()) == 5
    assert boxes[0] > 50
    if "--fp16" not in arguments:
        assert (matches >= 0.9 * boxes - 2).all(), printed
    return printed


@pytest.mark.slow
def test_on_onnx_runtime(example, capsys):
    run(example, capsys, "--backend", "onnxruntime")


@pytest.mark.slow
@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", [[], ["--fp16"]], ids=["fp32", "fp16"])
def test_one_engine_and_one_graph_serve_all_frames(example, capsys, precision):
    printed = run(example, capsys, "--backend", "tensorrt", "--optimization-level", "0", *precision)
    assert "CUDA graphs: 1\n" in printed


def test_the_comparison_names_the_stage_that_differs(example):
    model, compare = example["CenterPoint"](example["SMALL"]), example["compare"]
    maps, sites = torch.randn(6, 6, len(model.centres), 3), torch.tensor([7])
    right = model.decode(maps, sites)
    compare(model, right, right, 1e-3)

    one_branch_off = maps.clone()
    one_branch_off[:, 4] *= 1.002
    faults = {
        "sites": right._replace(sites=sites + 1),
        "maps": model.decode(one_branch_off, sites),
        "boxes": right._replace(boxes=right.boxes.half().float()),
    }
    for stage, wrong in faults.items():
        with pytest.raises(SystemExit, match=f"{stage} differ"):
            compare(model, wrong, right, 1e-3)
