"""Bad input gives status 2, one line that names the cause, and JSON."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import text_model

from opgraft.base.array_files import save_arrays
from opgraft.cli import COMMANDS, Result, main
from opgraft.cli import fold as fold_command
from opgraft.graph.model_inputs import read_inputs


@pytest.fixture
def refusal(cli, models):
    def run(*words):
        status, result, error = cli(*words)
        assert (status, error.count("\n")) == (2, 1), error
        return result["error"]

    return run


@pytest.mark.parametrize("command", [*COMMANDS, "no-such-command"])
def test_an_unknown_argument(refusal, command):
    assert "--help" in refusal(command, "--no-such-option")


def test_files_may_come_after_options_or_after_two_dashes(cli, models):
    assert cli("run", "in.onnx", "-o", "y.npy", "x.npy")[0] == 0
    assert np.load("y.npy").tolist() == [4] * 300
    os.rename("in.onnx", "-in.onnx")
    assert main(["fold", "-o", "out.onnx", "--", "-in.onnx"]) == 0


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import opgraft\nopgraft.lod()", "ops.py:2: AttributeError"),
        ("\ndef", "ops.py:2: SyntaxError"),
        ("raise SystemExit(0)", "ops.py:1: SystemExit"),
        ("import opgraft\nraise opgraft.Error('one\\ntwo')", "one; two"),
    ],
)
def test_a_faulty_script(refusal, script, message):
    Path("ops.py").write_text(script)
    assert message in refusal("list", "ops.py")


def test_an_unexpected_exception(cli, refusal, monkeypatch):
    monkeypatch.setattr(fold_command, "fold", lambda model: {}["key"])
    assert "unexpected KeyError: 'key'" in refusal("fold", "in.onnx", "-o", "out.onnx")
    monkeypatch.setenv("OPGRAFT_TRACEBACK", "1")
    assert "Traceback" in cli("fold", "in.onnx", "-o", "out.onnx")[2]


def test_json_has_no_nan(cli, models, monkeypatch):
    monkeypatch.setattr(fold_command, "run", lambda args: Result([np.nan, -np.inf, 0.1], ""))
    assert cli("fold", "in.onnx", "-o", "out.onnx")[1] == ["nan", "-inf", 0.1]


def test_a_reader_that_stops_early():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        words = [sys.executable, "-m", "opgraft", "list"]
        process = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (0, b"")


@pytest.mark.parametrize("output", ["in.onnx/out", "x" * 300, "loop", "."])
def test_an_output_that_cannot_be_written(refusal, output):
    os.symlink("loop", "loop")
    assert refusal("fold", "in.onnx", "-o", output).startswith(output)


def test_bad_arrays(refusal):
    np.savez_compressed("damaged.npz", x=np.random.default_rng(0).random(300))
    with open("damaged.npz", "r+b") as file:
        file.seek(55)
        file.write(b"\xff" * 10)
    np.save("records.npy", np.zeros(3, [("a", "f4"), ("b", "f4")]))
    np.save("objects.npy", np.array([{}]))
    np.save("bytes.npy", np.zeros(300, "V4"))
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("x", "text")
    for name in ("damaged.npz", "short.npy"):
        assert f"{name} is truncated or damaged" in refusal("run", "in.onnx", name)
    for name in ("records.npy", "objects.npy", "other.zip", "in.onnx"):
        assert refusal("run", "in.onnx", name).startswith(f"{name} is not a numeric")
    assert "must fit float32" in refusal("run", "in.onnx", "bytes.npy")
    assert "given twice" in refusal("run", "in.onnx", "x=x.npy", "x=x.npy")
    assert "fit in memory" in refusal("verify", "in.onnx", "--shapes", f"x:{2**60}")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
        (b"PK\x03\x04", "zip archive"),
        (b"ir_version: 8\n", "not a binary ONNX file"),
    ],
)
def test_a_file_of_another_kind_is_not_called_truncated(refusal, start, message):
    Path("m.onnx").write_bytes(start)
    assert message in refusal("fold", "m.onnx", "-o", "out.onnx")


def test_a_valid_model_is_not_called_truncated(cli, models):
    zip_map = "y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)"
    graph = f"g (float[1, 2] x) => (seq(map(int64, float)) y) {{ {zip_map} }}"
    text_model("m.onnx", graph, domains=["ai.onnx.ml"])
    status, _, error = cli("fold", "m.onnx", "-o", "out.onnx")
    assert status == 0 or "Map types" in error


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(z)", "nothing defines the value 'z'"),
        ("z = Neg(x)", "nothing defines the value 'y'"),
        ("y = Neg(x) y = Abs(x)", "two nodes write the value 'y'"),
        ("y = Neg(z) z = Abs(y)", "part of a cycle"),
        (
            "y = If<then_branch = a () => (p) { p = Neg(z) }, else_branch = b () => (x) {}>(x)",
            "nothing defines the value 'z'",
        ),
    ],
)
def test_a_graph_that_no_runtime_loads(refusal, nodes, message):
    text_model("m.onnx", f"g (float[1] x) => (float[1] y) {{ {nodes} }}")
    assert message in refusal("lower", "m.onnx", "-o", "out.onnx")


def test_a_tensor_with_too_few_bytes(refusal):
    model = onnx.load("in.onnx")
    model.graph.initializer[0].raw_data = bytes(8)
    onnx.save(model, "m.onnx")
    assert "'a' needs 1200 bytes, and has 8" in refusal("lower", "m.onnx", "-o", "out.onnx")


def test_damage_that_still_parses(refusal):
    Path("m.onnx").write_bytes(Path("in.onnx").read_bytes().replace(b"Neg", b"N\xffg"))
    assert "not UTF-8" in refusal("lower", "m.onnx", "-o", "out.onnx")
    model = onnx.load("in.onnx")
    model.graph.node[0].attribute.add(name="axis")
    onnx.save(model, "m.onnx")
    assert "'axis' of Neg has no type" in refusal("lower", "m.onnx", "-o", "out.onnx")
    model.graph.initializer[0].data_type = 99
    onnx.save(model, "m.onnx")
    assert "unknown type 99" in refusal("lower", "m.onnx", "-o", "out.onnx")


def test_run_writes_strings_and_sequences_without_pickle(cli, models):
    text_model(
        "m.onnx",
        """g (float[300] x, float[1] w) =>
        (string[1] text, seq(float[n]) ragged, seq(float[1]) even)
        <float[1] w = {2}> {
            text = Cast<to = 8>(w)
            ragged = SequenceConstruct(x, w)
            even = SequenceConstruct(w, w)
        }""",
    )
    np.save("w.npy", [7.0])
    for more, w in (([], 2), (["w=w.npy"], 7)):
        assert cli("run", "m.onnx", "x.npy", *more, "-o", "y.npz")[0] == 0
        assert {name: array.tolist() for name, array in np.load("y.npz").items()} == {
            "text": [str(w)],
            "ragged.0": [1] * 300,
            "ragged.1": [w],
            "even": [[w], [w]],
        }


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
def test_8_bit_floats_come_back_from_a_file(tmp_path, dtype):
    array = np.array([0.5, -3], dtype)
    save_arrays(path := tmp_path / "x.NPY", {"x": array})
    found = read_inputs([str(path)], {"x": ir.DataType.from_numpy(array.dtype)})["x"]
    assert (found.dtype, found.tolist()) == (dtype, [0.5, -3])
