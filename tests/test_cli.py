"""The commands' files, errors and exit statuses."""

import dataclasses
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from support import EXAMPLES, node_model, op_types, run_python

import opgraft
from opgraft.bundled.silu import cases as silu_cases
from opgraft.cli import main
from opgraft.runtimes.trt.package import find_builder

X = np.linspace(-2, 2, 6, dtype=np.float32).reshape(2, 3)
SILU = X / (1 + np.exp(-X))


@pytest.fixture
def model(tmp_path):
    tensor = (TensorProto.FLOAT, ["n", 3])
    return node_model(
        tmp_path / "m.onnx", "silu", "opgraft", {"x": tensor}, {"file": tensor}, plugin_version="1"
    )


def test_build_then_list(cli, tmp_path, capsys):
    status, result, _ = cli(
        "build",
        EXAMPLES / "masked_pool.cu",
        "-o",
        library := tmp_path / "new/libpool.so",
        "--cpu-only",
    )
    assert (status, result["ops"], result["targets"]) == (0, ["demo::masked_pool"], ["cpu"])
    # In another process, or this CPU-only build would replace the op for the other tests.
    output = run_python(
        "import sys, opgraft.cli; opgraft.cli.main(sys.argv[1:])", "list", library
    ).stdout
    assert 'reduce: "mean" or "max"; default "mean"' in output
    assert "float16, int32 -> float16, int32" in output


def test_list_shows_the_bundled_ops(cli):
    ops = {op["name"]: op for op in cli("list")[1]["ops"]}
    assert {"name": "align_corners", "type": "bool", "default": False} in ops[
        "opgraft::grid_sample"
    ]["attributes"]
    assert ["bfloat16", "bfloat16"] in ops["opgraft::silu"]["types"]


@pytest.mark.parametrize(
    "spelling", ["npy", "named", "npz", "positional npz", "float64", "big-endian", "fortran"]
)
def test_run_takes_arrays_in_any_spelling(cli, model, tmp_path, spelling):
    arrays = {
        "float64": X.astype(np.float64),
        "big-endian": X.astype(">f4"),
        "fortran": np.asfortranarray(X),
    }
    np.save(word := tmp_path / "a=b.npy", arrays.get(spelling, X))
    if "npz" in spelling:
        np.savez(word := tmp_path / "in.npz", **({"x": X} if spelling == "npz" else {"arr_0": X}))
    status, result, _ = cli(
        "run", model, f"x={word}" if spelling == "named" else word, "-o", tmp_path / "out.npz"
    )
    assert (status, result["outputs"]) == (
        0,
        [{"name": "file", "dtype": "float32", "shape": [2, 3]}],
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["file"], SILU, rtol=1e-6)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (X[:, :2], "invalid dimensions"),
        (X.astype(np.float64) * 1e300, "input 'x' must fit float32"),
        (np.array([{}]), "is not a numeric .npy or .npz file"),
        (None, "the model takes 'x', got nothing"),
    ],
)
def test_run_refuses_wrong_inputs(cli, model, tmp_path, array, message):
    np.save(tmp_path / "x.npy", array)
    status, result, error = cli(
        "run", model, *[tmp_path / "x.npy"] * (array is not None), "-o", tmp_path / "out.npz"
    )
    assert status == 2
    assert message in error
    assert message in result["error"]
    assert not (tmp_path / "out.npz").exists()


def with_weights(folder, location, count):
    """y = silu(weights[index]), with the weights in external data."""
    weights = TensorProto(
        name="weights",
        data_type=TensorProto.FLOAT,
        dims=[count],
        data_location=TensorProto.EXTERNAL,
    )
    weights.external_data.add(key="location", value=location)
    nodes = [
        helper.make_node("Gather", ["weights", "index"], ["picked"]),
        helper.make_node("silu", ["picked"], ["y"], domain="opgraft", plugin_version="1"),
    ]
    index, y = (
        helper.make_tensor_value_info("index", TensorProto.INT64, [1]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [1]),
    )
    imports = [helper.make_opsetid("", 20), helper.make_opsetid("opgraft", 1)]
    proto = helper.make_model(
        helper.make_graph(nodes, "test", [index], [y], [weights]),
        opset_imports=imports,
        ir_version=10,
    )
    (folder / "big.onnx").write_bytes(proto.SerializeToString())
    return folder / "big.onnx"


@pytest.mark.parametrize(
    "command", ["graft", "fold", "lower", "run", "engine", "doctor", "verify", "bench"]
)
@pytest.mark.parametrize(
    "fault", ["absent", "empty", "truncated", "text", "folder", "no data", "short data", "outside"]
)
def test_a_bad_model_gives_one_line_and_no_output(cli, model, tmp_path, command, fault):
    contents = {"empty": b"", "truncated": model.read_bytes()[:-9], "text": b"name,value\n1,2\n"}
    path = tmp_path if fault == "folder" else tmp_path / "bad.onnx"
    if fault in contents:
        path.write_bytes(contents[fault])
    elif fault in ("no data", "short data", "outside"):
        (tmp_path / "short.bin").write_bytes(bytes(16 if fault == "outside" else 8))
        (folder := tmp_path / "inner").mkdir()
        location = {"no data": "gone.bin", "short data": "short.bin", "outside": "../short.bin"}[
            fault
        ]
        path = with_weights(folder if fault == "outside" else tmp_path, location, 4)
    flag = {"doctor": None, "bench": None, "verify": "--html"}.get(command, "-o")
    status, _, error = cli(command, path, *([flag, tmp_path / "out"] if flag else []))
    assert status == 2
    assert error.count("\n") == 1
    assert str(path) in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["list", "check"])
@pytest.mark.parametrize("fault", ["truncated", "text", "another library"])
def test_a_bad_library(cli, tmp_path, command, fault):
    whole = opgraft.library_path().read_bytes()
    (path := tmp_path / "libbad.so").write_bytes(
        whole[: len(whole) // 2] if fault == "truncated" else b"hello" * 50
    )
    if fault == "another library":
        shutil.copy(opgraft._core.__file__, path)
    status, _, error = cli(command, path)
    assert status == 2
    assert str(path) in error


@pytest.mark.slow
def test_a_model_past_2_gb(cli, tmp_path):
    count = 2**29 + 1024
    with open(tmp_path / "weights.bin", "wb") as file:
        file.seek(4 * (count - 1))
        file.write(np.float32(2).tobytes())
    path = with_weights(tmp_path, "weights.bin", count)
    np.save(tmp_path / "index.npy", [count - 1])
    try:
        assert cli("doctor", path)[0] == 0
        lowered = tmp_path / "out/low.onnx"
        assert cli("lower", path, "-o", lowered)[0] == 0
        assert "silu" not in [
            node.op_type for node in onnx.load(lowered, load_external_data=False).graph.node
        ]
        grafted = tmp_path / "out/grafted.onnx"
        assert cli("graft", lowered, "-o", grafted, "--ops", "silu")[1]["nodes"][0]["grafted"]
        assert cli("fold", grafted, "-o", grafted)[0] == 0
        assert cli("verify", grafted, "--original", lowered, "-i", tmp_path / "index.npy")[0] == 0
        assert cli("bench", path, "-i", tmp_path / "index.npy")[0] == 0
        for each in (lowered, grafted):
            assert cli("run", each, tmp_path / "index.npy", "-o", tmp_path / "y.npy")[0] == 0
            np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [1.7615942], rtol=1e-6)
        if find_builder():
            assert cli("engine", path, "-o", tmp_path / "out/big.engine")[0] == 0
    finally:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


def test_lowering_in_place_and_twice(cli, model):
    assert cli("lower", model, "-o", model)[1]["lowered"] == {"opgraft::silu": 1}
    once = model.read_bytes()
    assert op_types(model) == ["Sigmoid", "Mul"]
    assert onnx.load(model).graph.output[0].name == "file"
    assert cli("lower", model, "-o", model)[1]["lowered"] == {}
    assert model.read_bytes() == once


def test_names_in_a_model_stay_text(tmp_path, capsys):
    tensor = (TensorProto.FLOAT, [1])
    path = node_model(tmp_path / "m.onnx", "x\x1b[2J", "acme", {"x": tensor}, {"y": tensor})
    assert main(["doctor", str(path)]) == 1
    assert "acme::x\\x1b[2J" in capsys.readouterr().out


def test_bench_prints_ours_beside_the_peers_and_the_copy(cli):
    status, result, _ = cli("bench", "silu", "--device", "cpu")
    [case] = result["cases"]
    assert (status, list(case["peers"])) == (0, ["PyTorch", "ONNX Runtime"])
    assert min(case["ours"], case["copy"], *case["peers"].values()) > 0


def test_bench_tells_a_terminal_which_case_it_is_at(cli, monkeypatch):
    words = "bench", "silu", "--device", "cpu", "--dtype", "bf16"
    assert "silu" not in cli(*words)[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "silu 1x64" in cli(*words)[2]


def test_bench_fails_on_a_wrong_result(cli, monkeypatch):
    monkeypatch.setattr(
        silu_cases,
        "CASES",
        [dataclasses.replace(case, peer=torch.relu) for case in silu_cases.CASES],
    )
    assert cli("bench", "silu", "--device", "cpu", "--dtype", "bf16")[0] == 1
