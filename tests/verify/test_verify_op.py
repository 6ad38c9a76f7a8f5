"""The verifier, on one op."""

import json
import runpy
import shlex
from math import inf, nan
from pathlib import Path

import pytest
import torch

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("one_thread")
FAULTY = Path(__file__).with_name("faulty_ops.py")


@pytest.mark.slow
@pytest.mark.parametrize("op", [ops.silu, ops.grid_sample, ops.interpolate], ids=repr)
def test_the_bundled_ops_pass(op):
    report = opgraft.verify(op, rounds=2)
    assert report.passed, str(report)
    ran = {row.kind for row in report.checks if row.status == "passed"}
    on_gpu = {"pytorch-cuda", "plugin-cuda"} if torch.cuda.is_available() else set()
    assert ran >= {"pytorch-cpu", "onnxruntime-cpu", *on_gpu}
    assert {row.detail for row in report.checks if row.status == "not run"} <= {
        "needs a GPU",
        "needs ONNX Runtime's CUDAExecutionProvider",
    }
    cases = [row.name for row in report.steps if row.status == "passed"]
    for kind in ("bfloat16", "[0,|, 0,|, 0]", "not all finite"):
        assert any(word in case for case in cases for word in kind.split("|")), kind


def test_ops_with_every_feature_pass(samples, masked_pool):
    for op in (masked_pool, samples.affine, samples.join, samples.tile, samples.positives):
        report = opgraft.verify(op, rounds=1)
        assert report.passed, str(report)


@pytest.mark.slow
def test_a_failure_shrinks_to_a_case_that_one_command_replays(cli):
    status, report, _ = cli("verify", "tail", "--library", FAULTY, "--rounds", "4")
    assert (status, report["passed"]) == (1, False)
    assert {row["name"] for row in report["checks"] if row["status"] == "failed"} == {"float16"}
    words = shlex.split(report["replay"])
    case = json.loads(words[-1])
    assert (case["shapes"], case["attributes"]) == ([[1, 8]], {"mode": "wrong"})

    status, again, _ = cli(*words[1:])
    assert (status, again["first_divergence"]) == (1, report["first_divergence"])
    assert cli(*words[1:-1], words[-1].replace("[1,8]", "[1,7]"))[0] == 0


def test_a_kernel_that_crashes_gives_a_report(cli):
    status, report, _ = cli("verify", "tail", "--library", FAULTY, "--attribute", "crash_at=2")
    assert status == 1
    assert "crashed (Aborted)" in report["first_divergence"]["detail"]
    assert '"crash_at":2' in report["replay"]


def test_a_reference_that_never_runs_is_no_pass():
    op = runpy.run_path(FAULTY)["library"].slight
    op.reference = lambda x: 1 / 0
    report = opgraft.verify(op, rounds=1)
    assert not report.passed
    assert "the reference fails: division by zero" in str(report)
    op.reference = None
    with pytest.raises(opgraft.Error, match="faulty::slight has no reference"):
        opgraft.verify(op)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gelu"], "gelu is neither a file nor one of the ops"),
        (["silu", "--case", "{}"], "this is not a case that verify has printed"),
        (["silu", "--shapes", "x:1"], "--shapes is not for an op"),
    ],
)
def test_wrong_requests(cli, words, message):
    status, _, error = cli("verify", *words)
    assert status == 2
    assert message in error


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([inf, -inf, nan, 2], [inf, nan, nan, 2], 0),
        ([nan], [inf], inf),
        ([-inf], [inf], inf),
        ([1], [nan], inf),
        ([nan], [1], inf),
        ([[1]], [1], inf),
    ],
)
def test_the_measure_of_error(found, expected, error):
    assert relative_error(found, expected) == error
