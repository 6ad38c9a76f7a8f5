"""A stopped command leaves the old output or the new one, and every other file as it was."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import ROOT

from opgraft.runtimes.trt.package import find_builder

STATUSES = {"SIGKILL": {-signal.SIGKILL}, "SIGINT": {130}, "ENOSPC": {0, 2}}


@pytest.fixture(scope="module")
def interrupter():
    command = [sys.executable, Path(__file__).with_name("interrupter.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        yield it


@pytest.fixture
def stopped(interrupter, models, contents):
    """Gives the folder after each stop and after a whole run. Only `outputs` may have changed."""

    def run(line, outputs, how="SIGKILL"):
        before = contents(Path.cwd())
        print(json.dumps([str(Path.cwd()), how, line.split()]), file=interrupter.stdin, flush=True)
        *stops, last = json.loads(interrupter.stdout.readline())
        assert last == 0
        assert stops
        assert set(stops) <= STATUSES[how]
        folders = [Path(f"{Path.cwd()}.{index}") for index in range(len(stops) + 1)]
        for folder in folders:
            changed = {name for name, _ in before.items() ^ contents(folder).items()}
            assert all(name.startswith(outputs) for name in changed), folder
        return folders

    return run


def test_a_careless_writer_is_caught(stopped):
    Path("out").write_text("old")
    assert [(x / "out").read_text() for x in stopped("overwrite out", "out")] == ["", "new"]


@pytest.mark.parametrize(
    ("command", "old_data"),
    [
        ("graft", "out.onnx.data"),
        ("lower", "out.onnx.data"),
        ("prepare --target tensorrt:10.3", "out.onnx.data"),
        ("fold", None),
    ],
)
def test_a_model_and_its_weights_change_together(stopped, models, command, old_data):
    models.write("out.onnx", b=9, data=old_data)
    folders = stopped(f"{command} in.onnx -o out.onnx", "out.onnx")
    results = [models.result(folder / "out.onnx") for folder in folders]
    assert results == [8] * results.count(8) + [4] * results.count(4)
    assert (results[0], results[-1]) == (8, 4)
    assert sorted(x.name for x in folders[-1].glob("out*")) == ["out.onnx", "out.onnx.data"]


@pytest.mark.parametrize("how", STATUSES)
def test_in_place(stopped, models, how):
    folders = stopped("fold in.onnx -o in.onnx", "in.onnx", how)
    assert {models.result(folder / "in.onnx") for folder in folders} == {4}
    # Unlike ONNX Runtime, onnx refuses weights that are a link.
    assert {len(onnx.load(folder / "in.onnx").graph.node) for folder in folders} == {3, 2}


def test_a_model_without_external_data(stopped, models):
    models.write("small.onnx")
    folders = stopped("fold small.onnx -o small.onnx", "small.onnx")
    assert len({(folder / "small.onnx").read_bytes() for folder in folders}) == 2
    assert models.result(folders[-1] / "small.onnx") == 4


@pytest.mark.parametrize(("name", "how"), [("y.npy", "SIGINT"), ("y.npz", "SIGKILL")])
def test_run(stopped, name, how):
    Path(name).write_text("old")
    files = [folder / name for folder in stopped(f"run in.onnx x.npy -o {name}", name, how)]
    written = [np.load(file) for file in files if file.read_bytes() != b"old"]
    assert 0 < len(written) < len(files)
    assert all((y["y"] if name == "y.npz" else y).tolist() == [4] * 300 for y in written)


def test_verify(stopped):
    Path("page").write_text("old")
    folders = stopped("verify in.onnx --html page", "page")
    pages = [(folder / "page").read_text().strip() for folder in folders]
    assert {page if page == "old" else page[-7:] for page in pages} == {"old", "</html>"}


def test_bundle(stopped, models, contents):
    folders = stopped("bundle in.onnx -o repository --served-at /models", "repository/in/")
    whole = contents(folders[-1])
    assert models.result(folders[-1] / "repository/in/1/model.onnx") == 4
    assert all(contents(x) == whole or not (x / "repository/in").exists() for x in folders)


@pytest.mark.slow
def test_build(stopped):
    shutil.copy(ROOT / "tests/isa_probe.cpp", source := Path.cwd().with_name("op.cpp"))
    Path("lib.so").write_text("old")
    folders = stopped(f"build {source} -o lib.so --cpu-only", "lib.so")
    new = (folders[-1] / "lib.so").read_bytes()
    assert new.startswith(b"\x7fELF")
    assert {(folder / "lib.so").read_bytes() for folder in folders} == {b"old", new}


@pytest.mark.slow
def test_engine_and_its_timing_cache(stopped):
    if not find_builder():
        pytest.skip("needs TensorRT or TensorRT-RTX")
    for name in ("out.engine", "out.cache"):
        Path(name).write_text("old")
    folders = stopped("engine in.onnx -o out.engine --timing-cache out.cache --no-check", "out.")
    for name in ("out.engine", "out.cache"):
        # Two builds need not give the same bytes.
        sizes = {(folder / name).stat().st_size for folder in folders}
        assert sizes == {len("old"), (folders[-1] / name).stat().st_size}
        assert len(sizes) == 2
