"""The verifier's guard bands and compute-sanitizer, on a GPU."""

from pathlib import Path

import pytest
import torch

import opgraft
from opgraft.tools.verifier.case import Case
from opgraft.tools.verifier.sanitizers import run_sanitizers

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]


@pytest.fixture(scope="module")
def twice():
    op = opgraft.load(Path(__file__).with_name("planted_cuda_ops.cu")).twice
    opgraft.reference(op)(lambda x, fault: 2 * x)
    return op


def test_the_sound_kernel_passes(twice):
    report = opgraft.verify(twice, rounds=1)
    assert report.passed, str(report)
    passed = {row.kind for row in report.checks if row.status == "passed"}
    assert passed >= {"pytorch-cuda", "plugin-cuda"}


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("past the output", "writes past the end of the output y"),
        ("past the scratch", "writes past the end of its scratch"),
        ("into the input", "changes the input x"),
        ("scratch not cleared", "uninitialised"),
    ],
)
def test_a_planted_fault_fails(twice, fault, said):
    report = opgraft.verify(twice, attributes={"fault": fault}, rounds=1)
    assert not report.passed
    assert said in report.first_divergence.detail


@pytest.mark.slow
def test_compute_sanitizer_names_the_case_that_overruns(twice):
    report = opgraft.verify(twice, torch.rand(5), sanitize=True)
    rows = [row for row in report.checks if row.kind.startswith("compute-sanitizer")]
    if rows[0].status == "not run":
        pytest.skip(rows[0].detail)
    assert [row.status for row in rows] == ["passed", "passed"]
    cases = [Case("", ["float32"], [[5]], {"fault": x}) for x in ("none", "past the output")]
    _, (row, culprit), _ = run_sanitizers(twice, cases)
    assert (row.status, culprit.attributes) == ("failed", cases[1].attributes)
    assert "Invalid __global__ write" in row.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deform_conv2d", "grid_sample", "nms", "roi_align"])
def test_a_bundled_op_passes_on_the_gpu(name):
    report = opgraft.verify(getattr(opgraft.ops, name), rounds=1)
    assert report.passed, str(report)
    assert "pytorch-cuda" in {row.kind for row in report.checks if row.status == "passed"}
