"""The comparison of a new engine with its model tells a close call from a wrong result."""

import numpy as np
import onnx_ir as ir
import pytest
from support import text_model

from opgraft.runtimes.trt.compare import compare_outputs, output_choices

INDICES = np.arange(10, 20)
SCORES = 2.0 ** -np.arange(10, dtype=np.float32)
COUNTS = np.array([52, 31, 64, 17, 40, 27])
ONE_FLIPPED = np.where(INDICES == 13, 99, INDICES)


@pytest.mark.parametrize(
    ("found", "expected", "as_choice", "otherwise"),
    [
        pytest.param(INDICES, INDICES, "passed", "passed", id="equal"),
        pytest.param(SCORES * 1.001, SCORES, "passed", "passed", id="rounded"),
        pytest.param(ONE_FLIPPED, INDICES, "not run", "not run", id="one flipped"),
        pytest.param(np.roll(INDICES, 1), INDICES, "not run", "failed", id="indices reordered"),
        pytest.param(SCORES[::-1] * 1.001, SCORES, "not run", "failed", id="scores reordered"),
        pytest.param(INDICES[1:], INDICES, "not run", "failed", id="one fewer kept"),
        pytest.param(INDICES[:2], INDICES, "failed", "failed", id="most dropped"),
        pytest.param(COUNTS - [1, -1, 2, 0, 1, -2], COUNTS, "not run", "failed", id="close counts"),
        pytest.param(COUNTS // 2, COUNTS, "failed", "failed", id="half the counts"),
        pytest.param(INDICES[:0], INDICES, "failed", "failed", id="none kept"),
        pytest.param(INDICES + 100, INDICES, "failed", "failed", id="other indices"),
        pytest.param(np.full(10, 10), INDICES, "failed", "failed", id="one index repeated"),
        pytest.param(SCORES * 1.3, SCORES, "failed", "failed", id="other scores"),
        pytest.param(SCORES * np.nan, SCORES, "failed", "failed", id="nan"),
    ],
)
def test_the_status_of_one_output(found, expected, as_choice, otherwise):
    assert compare_outputs({"y": found}, [expected], 1e-2, {"y"}).status == as_choice
    assert compare_outputs({"y": found}, [expected], 1e-2).status == otherwise


def test_a_close_call_does_not_hide_a_wrong_output():
    found = {"kept": np.roll(INDICES, 1), "scores": SCORES * 1.05}
    finding = compare_outputs(found, [INDICES, SCORES], 1e-2, {"kept"})
    assert finding.status == "failed"
    assert "'scores'" in finding.detail


def test_the_choices_are_the_outputs_that_follow_from_a_selection(tmp_path):
    graph = """g (float[9] x) => (float[3] best, float[3] gathered, float[9] plain)
        <int64[1] k = {3}> {
        best, where = TopK(x, k)
        plain = Relu(x)
        gathered = Gather(plain, where) }"""
    assert output_choices(ir.load(text_model(tmp_path / "m.onnx", graph))) == {"best", "gathered"}
