"""What an output may replace: never an input, another model's weights, a link or a pipe."""

import io
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import text_model

from opgraft import Error
from opgraft.base.paths import atomic_write
from opgraft.cli import fold as fold_command
from opgraft.graph.files import load_model, save_model
from opgraft.runtimes.fold import fold


@pytest.mark.parametrize("spelling", [str, os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("run in.onnx x.npy -o", "in.onnx"),
        ("run in.onnx x.npy -o", "in.onnx.data"),
        ("run in.onnx x=x.npy -o", "x.npy"),
        ("fold in.onnx -o", "in.onnx.data"),
        ("graft in.onnx --library ops.py -o", "ops.py"),
        ("lower in.onnx --library ops.py -o", "other.onnx"),
        ("prepare in.onnx --target tensorrt:10 -o", "in.onnx"),
        ("engine in.onnx -o", "in.onnx.data"),
        ("engine in.onnx -o out.engine --timing-cache", "in.onnx"),
        ("verify in.onnx --html", "in.onnx"),
        ("verify in.onnx -i x.npy --html", "x.npy"),
        ("verify in.onnx --original other.onnx --html", "other.bin"),
        ("verify silu --library ops.py --html", "ops.py"),
        ("verify silu -i x=x.npy --html", "x.npy"),
        ("build op.cpp -o", "op.cpp"),
    ],
)
def test_no_output_replaces_an_input(cli, models, contents, line, victim, spelling):
    models.write("other.onnx", data="other.bin")
    Path("ops.py").write_text("import opgraft.graph.files as f; f.load_model('other.onnx')")
    Path("op.cpp").write_text("// a source")
    if spelling is not str:
        spelling(victim, victim := "alias")
    before = contents(Path.cwd())
    status, _, error = cli(*line.split(), victim)
    assert (status, "would overwrite" in error) == (2, True), error
    assert contents(Path.cwd()) == before


def test_an_engine_and_its_timing_cache_need_two_files(cli, models):
    status, _, error = cli("engine", "in.onnx", "-o", "out", "--timing-cache", "../work/out")
    assert (status, "two outputs" in error) == (2, True)


@pytest.mark.parametrize("share", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("source", ["kept.bak", "third.onnx"])
def test_weights_that_another_model_uses_stay(cli, models, share, source):
    models.write("third.onnx", data="third.bin")
    share("in.onnx", "kept.bak")
    weights = Path("in.onnx.data").read_bytes()
    for _ in range(2):
        assert cli("fold", source, "-o", "in.onnx")[0] == 0
        assert Path("in.onnx.data").read_bytes() == weights
        assert (models.result("kept.bak"), models.result("in.onnx")) == (4, 4)
        assert sorted(map(str, Path().glob("in.*"))) == [
            "in.onnx",
            "in.onnx.1.data",
            "in.onnx.data",
        ]


def test_weights_that_a_model_in_the_folder_above_uses_stay(cli, models):
    Path("sub").mkdir()
    models.write("top.onnx", data="sub/in.onnx.data")
    shutil.copy("in.onnx", "sub")
    assert cli("fold", "top.onnx", "-o", "sub/in.onnx")[0] == 0
    assert (models.result("top.onnx"), models.result("sub/in.onnx")) == (4, 4)


def test_a_file_that_only_has_the_name_of_the_weights_stays(cli, models):
    models.write("out.onnx")
    Path("out.onnx.data").write_text("notes")
    assert cli("fold", "in.onnx", "-o", "out.onnx")[0] == 0
    assert (Path("out.onnx.data").read_text(), models.result("out.onnx")) == ("notes", 4)


def test_a_model_can_be_saved_again_after_its_weights_were_replaced(models):
    model = load_model("in.onnx")
    fold(model)
    save_model(model, "in.onnx")
    save_model(model, "again.onnx")
    assert (models.result("in.onnx"), models.result("again.onnx")) == (4, 4)
    with pytest.raises(Error, match="own external data"):
        save_model(model, "in.onnx.data")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_may_consist_of_links(cli, models, link):
    """As in a snapshot made by cp -al, and in Hugging Face's cache."""
    Path("snapshot").mkdir()
    for name in ("in.onnx", "in.onnx.data"):
        link(Path(name).absolute(), f"snapshot/{name}")
    assert cli("fold", "snapshot/in.onnx", "-o", "out.onnx")[0] == 0
    assert models.result("out.onnx") == 4


def test_a_hard_link_keeps_the_old_model_and_its_weights(cli, models, contents):
    shutil.copytree(".", snapshot := Path("../snapshot"), copy_function=os.link)
    before = contents(snapshot)
    assert cli("fold", "in.onnx", "-o", "in.onnx")[1]["folded"] == {"Neg": 1}
    assert (contents(snapshot), models.result("in.onnx")) == (before, 4)


@pytest.mark.parametrize("target", ["in.onnx", "new.onnx"])
def test_a_symbolic_link_is_written_through(cli, models, target):
    os.symlink(target, "link.onnx")
    assert cli("fold", "in.onnx", "-o", "link.onnx")[0] == 0
    assert (os.readlink("link.onnx"), len(onnx.load(target).graph.node)) == (target, 2)
    assert models.result("link.onnx") == 4


def test_a_link_into_another_folder_takes_one_file_only(cli, models):
    os.symlink("../elsewhere.onnx", "link.onnx")
    assert "link into another folder" in cli("fold", "in.onnx", "-o", "link.onnx")[2]
    assert not Path("link.onnx").exists()
    models.write("small.onnx")
    assert cli("fold", "small.onnx", "-o", "link.onnx")[0] == 0
    assert models.result("../elsewhere.onnx") == 4


def test_a_pipe_gets_the_bytes(cli, models):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert cli("run", "in.onnx", "x.npy", "-o", "pipe")[0] == 0
        assert np.load(io.BytesIO(reader.read()))["y"].tolist() == [4] * 300
        assert "needs a second file" in cli("fold", "in.onnx", "-o", "pipe")[2]
    assert Path("pipe").is_fifo()
    assert "is a pipe" in cli("fold", "pipe", "-o", "out.onnx")[2]


def test_the_report_stays_out_of_a_model_on_standard_output(models):
    models.write("small.onnx")
    words = [sys.executable, "-m", "opgraft", "fold", "small.onnx", "-o", "/proc/self/fd/1"]
    process = subprocess.run(words, capture_output=True, check=True)
    assert (models.result(process.stdout), b"folded 1" in process.stderr) == (4, True)


def test_modes_and_owners_are_kept(cli, models):
    models.write("out.onnx")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    modes = {"in.onnx": 0o640, "in.onnx.data": 0o600, "out.onnx": 0o604}
    for name, mode in modes.items():
        os.chown(name, *owner)
        os.chmod(name, mode)
        os.utime(name, (0, 0))
    for output in ("out.onnx", "in.onnx"):
        assert cli("fold", "in.onnx", "-o", output)[0] == 0
    for name, mode in {**modes, "out.onnx.data": 0o604}.items():
        status = os.stat(name)
        assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (mode, *owner)
        assert status.st_mtime > 0


def test_a_read_only_file_is_not_replaced(models):
    Path().chmod(0o777)
    Path("x.npy").chmod(0o444)
    real = os.getuid()
    os.setresuid(real or 1234, -1, -1)  # Root may write anything.
    try:
        with pytest.raises(PermissionError, match=r"x\.npy"), atomic_write("x.npy"):
            pass
    finally:
        os.setresuid(real, -1, -1)


def test_a_bundle_replaces_nothing(cli, models):
    os.symlink("gone", "in")
    assert "exists already" in cli("bundle", "in.onnx", "-o", ".")[2]
    assert "must be a folder" in cli("bundle", "in.onnx", "-o", "in.onnx")[2]


@pytest.mark.parametrize("fault", ["lost weights", "wrong type"])
def test_a_result_that_would_not_load_is_not_written(cli, models, contents, monkeypatch, fault):
    def faulty_pass(model):
        if fault == "lost weights":
            del model.graph.initializers["b"]
        else:
            model.graph[0].op_type = "Not"
        return {}

    monkeypatch.setattr(fold_command, "fold", faulty_pass)
    before = contents(Path.cwd())
    status, _, error = cli("fold", "in.onnx", "-o", "in.onnx")
    assert (status, "in.onnx was not written" in error) == (2, True)
    assert contents(Path.cwd()) == before


def test_a_model_that_only_tensorrt_might_take(cli, models, caplog):
    text_model("m.onnx", "g (float[2] a, int64[2] b) => (float[2] y) { y = Add(a, b) }")
    assert cli("lower", "m.onnx", "-o", "out.onnx")[0] == 0
    assert "ONNX Runtime loads neither m.onnx nor the result" in caplog.text
    assert "m.onnx does not load" in cli("bundle", "m.onnx", "-o", "repository")[2]
    assert os.listdir("repository") == []
