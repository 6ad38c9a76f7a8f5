"""How a compiled engine is called, and its comparison across the profile."""

import pytest
import torch
from support import engine_of, text_model
from torch.export import Dim

import opgraft
from opgraft.pytorch.engine_module import EngineModule

pytestmark = pytest.mark.tensorrt


class Keywords(torch.nn.Module):
    def forward(self, batch, cache, gain=None):
        cache.add_(batch["a"])
        return {"z": (batch["a"] - batch["b"]) * gain, "none": None, "a": [cache + 1]}


def test_keywords_keys_none_and_a_written_argument():
    a, b, gain = torch.randn(3, 2, 4, device="cuda")
    model = Keywords().eval()
    fast = engine_of(model, ({"a": a, "b": b}, a * 0), kwargs={"gain": gain})
    ours, theirs = torch.ones_like(a), torch.ones_like(a)
    found = fast({"b": a, "a": b}, gain=gain, cache=ours)
    torch.testing.assert_close((found, ours), (model({"a": b, "b": a}, theirs, gain), theirs))


def test_compile_runs_the_engine_at_both_ends(monkeypatch):
    lengths, forward = set(), EngineModule.forward
    monkeypatch.setattr(
        EngineModule, "forward", lambda self, x: lengths.add(len(x)) or forward(self, x)
    )
    engine_of(torch.sin, torch.rand(8, 3, device="cuda"), ({0: Dim("n", min=2, max=40)},))
    assert {2, 8, 40} <= lengths


def test_a_frozen_size_is_refused():
    x = torch.rand(8, 3, device="cuda")
    with pytest.raises(opgraft.Error, match="The exporter froze"):
        engine_of(lambda x: x * 2 if x.shape[0] > 20 else x + 1, x, ({0: Dim("n", max=40)},))


def test_an_index_beyond_a_table_does_not_reach_the_gpu():
    table = torch.rand(10, device="cuda")
    engine_of(
        lambda x: x + torch.embedding(table[:, None], torch.arange(x.shape[0], device=x.device)),
        torch.rand(8, 1, device="cuda"),
        ({0: Dim("n", max=40)},),
    )
    torch.cuda.synchronize()


def test_the_command_compares_at_min_opt_and_max(cli, tmp_path):
    path = text_model(tmp_path / "m.onnx", "g (float[n] x) => (float[n] y) { y = Sin(x) }", 17)
    shapes = ["--minShapes=x:1", "--optShapes=x:4", "--maxShapes=x:9"]
    _, result, error = cli("engine", path, "-o", tmp_path / "m.engine", *shapes)
    assert [each["status"] for each in result["findings"]] == ["passed"] * 3, error
