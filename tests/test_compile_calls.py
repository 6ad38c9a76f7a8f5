"""A compiled module is called as its model is, and an export is a file that loads."""

import collections
import enum
import pickle
import types

import onnx
import pytest
import torch
from support import Lambda, plain_session, run_session
from torch import nn

import opgraft
from opgraft.torch2trt import TRTModule, torch2trt

A, B, C = torch.randn(3, 2, 4)
Pair = collections.namedtuple("Pair", "low high")


def compiled(model, args, **options):
    return opgraft.compile(model.eval(), args, "onnxruntime", **options)


class Keywords(nn.Module):
    def forward(self, batch, mask=None, gain=None, power=1, *, bias=None):
        y = (batch["a"] - batch["b"][0]) ** power * gain + bias
        return {"y": y, "none": mask, "add": [y + 1, Pair(y - 2, None)], "gain": gain * 2}


def test_keywords_keys_and_none():
    model, batch = Keywords(), {"a": A, "b": [B]}
    fast = compiled(model, (batch,), kwargs={"bias": C, "gain": C})
    session = fast.runner.session
    assert [x.name for x in session.get_outputs()] == ["y", "add_0", "add_1_low", "gain_output"]
    expected = model(batch, gain=A, bias=B)
    for each in (fast, pickle.loads(pickle.dumps(fast))):
        for found in (
            each({"b": [B], "a": A}, gain=A, bias=B),
            each(bias=B, gain=A, batch=batch, power=1),
            each(batch, None, A, bias=B),
        ):
            torch.testing.assert_close(found, expected)
    for args, kwargs, message in (
        (({"a": A, "c": [B]},), {"gain": A, "bias": B}, r"with batch\['b'\]\[0\], which"),
        ((batch, A, A), {"bias": B}, "without mask"),
        ((batch,), {"gain": A, "bias": B, "power": 2}, "without power"),
        ((batch,), {"gain": A}, "compiled for .*, got .*None"),
        ((batch,), {"batch": batch}, "both by position and by name"),
        ((A, B, C, C), {}, "which the call lacks"),
    ):
        with pytest.raises(opgraft.Error, match=message):
            fast(*args, **kwargs)


def test_a_last_dict_is_keywords_only_if_it_names_parameters():
    class Gain(nn.Module):
        def forward(self, x, mask=None, gain=None):
            return x * gain

    torch.testing.assert_close(compiled(Gain(), (A, {"gain": B}))(A, {"gain": C}), A * C)
    model = Lambda(lambda batch: batch["x"] + 1)
    assert opgraft.verify(model, {"x": A}).passed


def test_a_dict_argument_before_an_empty_dict_of_keywords():
    class Model(nn.Module):
        def forward(self, x):
            return x["x"] + 1

    fast = compiled(Model(), ({"x": A}, {}))
    for found in (fast({"x": B}), fast({"x": B}, {}), fast(x={"x": B})):
        torch.testing.assert_close(found, B + 1)


class Difference(nn.Module):
    def forward(self, x, batch):
        return x + batch["a"] - batch["b"], None


def test_torch2trt_takes_dicts_by_key_also_when_loaded():
    converted, loaded = torch2trt(Difference().eval(), [A, {"a": B, "b": C}]), TRTModule()
    loaded.load_state_dict(converted.state_dict())
    for each in (converted, loaded):
        torch.testing.assert_close(each(A, batch={"b": B, "a": C}), (A + C - B, None))
        with pytest.raises(opgraft.Error, match="names and keys"):
            each(A, {"a": B, "c": C})


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))
        self.step, self.calls, self.last = step, 0, None

    def forward(self, x):
        return self.step(self, x)


def accumulates(self, x):
    self.total += x
    return self.total * 1


def counts_in_python(self, x):
    self.calls += 1
    return x * self.calls


def remembers(self, x):
    y = x - self.total
    self.total.copy_(x)
    return y


def warms_up(self, x):
    self.total += 1
    return torch.where(self.total > 100, x, -x)


def keeps_statistics(self, x):
    self.calls += 1
    self.total += 1
    return x + 1


@pytest.mark.parametrize("step", [accumulates, counts_in_python, remembers, warms_up])
def test_state_that_later_calls_read_is_refused(step):
    model = Stateful(step)
    model(A)
    before = model.total.clone()
    with pytest.raises(opgraft.Error, match=r"forward updates .*(total|calls)"):
        compiled(model, A)
    assert torch.equal(model.total, before)


def test_nested_state_is_refused():
    def step(self, x):
        self.last.layers[0]["sum"] = self.last.layers[0]["sum"] + x
        return self.last.layers[0]["sum"] * 2

    model = Stateful(step)
    model.last = types.SimpleNamespace(layers=[{"sum": B}])
    with pytest.raises(opgraft.Error, match=r"forward updates Stateful\.last\.layers\.sum"):
        compiled(model, A)
    assert model.last.layers[0]["sum"] is B


def test_state_is_reported_by_export_and_verify(tmp_path):
    with pytest.warns(UserWarning, match=r"forward updates Stateful\.total"):
        opgraft.export(Stateful(accumulates).eval(), A, tmp_path / "m.onnx")
    report = opgraft.verify(Stateful(accumulates).eval(), A)
    assert [row.kind for row in report.checks if row.status == "failed"] == ["state"]


def test_state_that_no_result_depends_on_is_accepted():
    torch.testing.assert_close(compiled(Stateful(keeps_statistics), A)(B), B + 1)


def test_an_argument_that_forward_writes_is_written():
    fast = compiled(Lambda(lambda x, cache: cache.add_(x) * 2), (A, B))
    cache = torch.zeros(2, 4)
    fast(A, cache)
    torch.testing.assert_close((fast(C, cache), cache), (2 * (A + C), A + C))


def test_two_clamps_of_one_tensor(tmp_path):
    model, x = Lambda(lambda x: (x.clamp(0, 255) + 1, x.clamp(-1, 1) * 2)), A * 200
    opgraft.export(model, x, path := tmp_path / "m.onnx")
    onnx.checker.check_model(path, full_check=True)
    torch.testing.assert_close(run_session(plain_session(path), x), model(x))


def test_a_graph_that_does_not_load_is_not_written(tmp_path):
    from onnxscript import opset18

    def mistyped(x):
        return opset18.Not(x)

    table = {torch.ops.aten.neg.default: mistyped}
    with pytest.raises(opgraft.Error, match="does not load"):
        opgraft.export(Lambda(torch.neg), A, tmp_path / "m.onnx", custom_translation_table=table)
    assert not list(tmp_path.iterdir())


def test_a_batch_norm_in_training_is_right_or_refused():
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3)), torch.randn(8, 3) * 5 + 2
    try:
        fast = opgraft.compile(model, x, "onnxruntime")
    except opgraft.Error as refusal:
        assert "running_mean" in str(refusal) and "eval()" in str(refusal)
    else:
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=0)


def test_a_complex_argument_and_constant_numbers_among_the_results():
    fast = compiled(Lambda(lambda z: (z * 2, z.shape[1], 0.5)), z := torch.complex(A, B))
    torch.testing.assert_close(fast(-z), (-2 * z, torch.tensor(4), torch.tensor(0.5)))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its torch.export takes no enum")
def test_an_enum_argument():
    mode = enum.Enum("Mode", "ONE TWO").TWO
    fast = compiled(Lambda(lambda x, mode: x * mode.value), (A, mode))
    torch.testing.assert_close(fast(B, mode), 2 * B)


def test_an_exported_program_is_called_by_name_and_by_key_too():
    model, batch = Keywords(), {"a": A, "b": [B]}
    program = torch.export.export(model, (batch,), {"gain": C, "bias": C + 1})
    fast = opgraft.compile(program, (batch,), "onnxruntime", kwargs={"bias": C, "gain": C})
    found = fast({"b": [B], "a": A}, bias=B, gain=A)
    torch.testing.assert_close(found, model(batch, gain=A, bias=B))


def test_a_store_into_a_dict_and_a_difference_on_the_example_are_warned_of():
    def function(x, state):
        state["sum"] = state["sum"] + x
        return x * (1 if torch.compiler.is_exporting() else 2)

    with pytest.warns(UserWarning) as caught:
        compiled(Lambda(function), (A, {"sum": B}))
    text = " ".join(str(each.message) for each in caught)
    assert "stores a tensor in a list or a dict" in text
    assert "differs from PyTorch on its example" in text
