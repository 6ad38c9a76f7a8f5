"""opgraft.diagnose on PyTorch models."""

import inspect
import json

import pytest
import torch
from support import Lambda, run_python, text_model
from torch.nn import functional

import opgraft


class Head(torch.nn.Module):
    def forward(self, scores):
        return scores.sort().values


class Hard(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Head()

    def forward(self, x, scores):
        small = functional.interpolate(x, size=(4, 4), mode="bilinear", antialias=True)
        product = torch.cumprod(x, -1)
        bessel = torch.special.i0(x)
        values = torch.linalg.svdvals(x)
        smooth = functional.gelu(x)
        narrow = x.to(torch.uint8).float()
        ring = functional.pad(x, (1, 1, 0, 0), mode="circular")
        return small, product, bessel, values, smooth, narrow, ring, self.head(scores)


class Branching(torch.nn.Module):
    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, x):
        if x.sum() > self.threshold:
            return x.sort().values
        return x[:3]


@pytest.mark.slow
def test_one_pass_gives_each_call_its_line_and_its_remedy():
    args = torch.rand(1, 2, 6, 6), torch.rand(4000)
    report = opgraft.diagnose(Hard().eval(), args, "tensorrt:8.6", ask_parser=False)
    found = {x.source.code.split()[0]: (x.effect, x.remedy, x.blocks) for x in report.problems}
    assert found == {
        "small": ("replaced", "bundled op", False),
        "product": ("replaced", "rewrite", False),
        "bessel": ("unexportable", "fallback", True),
        "values": ("unexportable", "fallback", True),
        "smooth": ("refused", "prepare", False),
        "narrow": ("refused", "edit", True),
        "ring": ("refused", "fallback", True),
        "return": ("replaced", "bundled op", False),
    }
    assert not report.passed
    line = inspect.getsourcelines(Head)[1] + 2
    assert f"{__file__}:{line}: return scores.sort().values" in str(report)
    assert "as opgraft::sort" in str(report)
    assert "aten::pad (Pad)" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["passed"] is False


def test_rtx_takes_no_fallback_and_a_plain_model_passes():
    x = torch.rand(3)
    [problem] = opgraft.diagnose(
        Lambda(torch.special.i0), x, "tensorrt:rtx", ask_parser=False
    ).problems
    assert (problem.op, problem.remedy) == ("aten::special_i0", "edit")
    report = opgraft.diagnose(Lambda(torch.add), (x, x), "tensorrt:11", ask_parser=False)
    assert report.passed
    assert str(report).startswith("TensorRT 11.0: nothing in the way.")


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "remedy"), [(-1e9, "legacy exporter"), (0, "edit")])
def test_a_branch_on_data_is_named_and_the_rest_is_still_checked(threshold, remedy):
    model = Branching(threshold).eval()
    report = opgraft.diagnose(model, torch.rand(4000), "tensorrt:10.3", ask_parser=False)
    branch, top_k = report.problems
    assert (branch.source.code, branch.remedy) == ("if x.sum() > self.threshold:", remedy)
    assert (top_k.op, top_k.remedy) == ("TopK", "bundled op")


def test_bad_input(tmp_path):
    with pytest.raises(opgraft.Error, match="got builtin_function"):
        opgraft.diagnose(torch.relu, torch.rand(3))
    with pytest.raises(opgraft.Error, match="does not run on these args"):
        opgraft.diagnose(torch.nn.Linear(2, 2).eval(), torch.rand(3))
    with pytest.raises(opgraft.Error, match="give target= by name"):
        opgraft.diagnose(tmp_path / "m.onnx", "tensorrt:8.6")


def test_a_file_needs_no_pytorch(tmp_path):
    path = text_model(tmp_path / "m.onnx", "g (float[2,2] x) => (float y) { y = Det(x) }")
    code = """
        import sys, opgraft
        report = opgraft.diagnose(sys.argv[1], target="tensorrt:8.5")
        print(report.blockers[0].op, "torch" in sys.modules)
    """
    assert run_python(code, path).stdout.split() == ["Det", "False"]
