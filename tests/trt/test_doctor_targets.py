"""`opgraft doctor --target`, the installed parser's answer, and what a failed build says."""

import onnx
import pytest
from support import text_model

from opgraft.graph.cutting import cut_out, feed_large_weights
from opgraft.graph.files import load_model
from opgraft.graph.origins import STACK_KEY
from opgraft.graph.tensorrt.target import Target
from opgraft.runtimes.trt import build
from opgraft.runtimes.trt.package import find_builder, load_package
from opgraft.tools.doctor.onnx_model import diagnose_onnx

SEVERAL = """
    g (float[1,1,8,8] x, float[9000] v) => (float[] a, float[] b, float[] c, float[] d)
    <int64[4] s = {1, 1, 4, 4}, int64[1] k = {4000}, int64[1] axis = {1}> {
        [shrink] a = Resize <mode = "linear", antialias = 1> (x, , , s)
        [det] b = Det(x)
        [top] c, i = TopK(v, k)
        [mean] d = ReduceMean(x, axis)
    }
"""
# No table knows that these extents do not fit.
MISMATCHED = """
    g (float[3,3] x) => (float[] y) <float[4] w = {1, 2, 3, 4}> {
        [first] a = Add(x, w)
        [det] b = Det(x)
        [fine] c = Relu(b)
        [second] y = MatMul(x, w)
    }
"""


@pytest.fixture
def rtx():
    package = load_package("tensorrt_rtx")
    if package is None or package is not find_builder():
        pytest.skip("needs TensorRT-RTX alone")
    return package


def test_one_pass_names_every_node_with_its_remedy(tmp_path):
    model = load_model(text_model(tmp_path / "m.onnx", SEVERAL))
    report = diagnose_onnx(model, Target.of("tensorrt:8.6"), ask=False)
    assert [(x.node, x.effect, x.remedy) for x in report.blockers] == [
        ("shrink", "misread", "graft"),
        ("det", "refused", "edit"),
        ("top", "limit", "graft"),
        ("mean", "misread", "prepare"),
    ]
    assert "`opgraft graft` replaces it with opgraft::interpolate" in str(report)
    assert str(report).startswith("TensorRT 8.6: 4 in the way.")


def test_only_a_named_target_decides_the_status(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("opgraft.cli.doctor.tensorrt_libraries", list)
    path = text_model(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Gelu(x) }")
    status, result, _ = cli("doctor", path, "--target", "tensorrt:8.5")
    assert (status, result["target"], result["problems"][0]["op"]) == (1, "TensorRT 8.5", "Gelu")
    assert (
        cli("prepare", path, "-o", ready := tmp_path / "ready.onnx", "--target", "tensorrt:8.5")[0]
        == 0
    )
    assert cli("doctor", ready, "--target", "tensorrt:8.5")[0] == 0

    path = text_model(path, "g (float[2,2] x) => (float y) { y = Det(x) }")
    status, result, _ = cli("doctor", path)
    assert (status, result["problems"][0]["op"]) == (0, "Det")
    assert "tensorrt:VERSION" in cli("doctor", path, "--target", "tensorrt:7")[2]
    assert "needs a model" in cli("doctor", "--target", "tensorrt:11")[2]


def test_names_stay_text(tmp_path):
    model = load_model(text_model(tmp_path / "m.onnx", SEVERAL))
    model.graph[1].name = "\x1b[2J{}"
    model.graph[1].metadata_props[STACK_KEY] = 'File "a\x07.py", line 1, in f\n    \x1b[0m'
    text = str(diagnose_onnx(model, Target.of("tensorrt:8.5"), ask=False))
    assert "a\\x07.py:1" in text
    assert not {"\x1b", "\x07"} & set(text)


def test_cutting_feeds_what_can_be_fed_and_drops_the_rest(tmp_path):
    graph = """
        g (float[2,2] x, bool c) => (float[] y, float[] z) {
            a = Neg(x)
            s = Shape(x)
            r = Reshape(a, s)
            z = If(c) <then_branch = t () => (float[] t1) { t1 = Abs(r) },
                       else_branch = e () => (float[] e1) { e1 = Sin(a) }>
            y = Relu(r)
        }
    """
    model = load_model(text_model(tmp_path / "m.onnx", graph))
    inner = model.graph[3].attributes["then_branch"].value[0]
    cut_out(model, [model.graph[1], inner])
    assert [node.op_type for node in model.graph] == ["Neg", "Relu"]
    assert [(x.name, x.shape) for x in model.graph.inputs] == [("x", [2, 2]), ("r", [2, 2])]
    assert [x.name for x in model.graph.outputs] == ["y"]


def test_large_weights_of_a_copy_become_inputs(tmp_path):
    model = load_model(text_model(tmp_path / "m.onnx", MISMATCHED))
    feed_large_weights(copy := model.clone(), min_bytes=16)
    assert [(x.name, x.shape) for x in copy.graph.inputs] == [("x", [3, 3]), ("w", [4])]
    assert not copy.graph.initializers
    assert model.graph.initializers["w"].const_value is not None


def test_the_parser_adds_all_that_the_tables_do_not_know(tmp_path, rtx):
    model = load_model(text_model(tmp_path / "m.onnx", MISMATCHED))
    report = diagnose_onnx(model, rtx.target)
    assert [(x.node, x.evidence == str(rtx)) for x in report.blockers] == [
        ("det", False),
        ("first", True),
        ("second", True),
    ]
    assert len(model.graph) == 4


@pytest.mark.parametrize("name", ["the_scatter", ""])
def test_a_failed_parse_names_its_node_and_line(tmp_path, cli, rtx, monkeypatch, name):
    monkeypatch.setattr(build, "find_blockers", lambda *_: [])  # So the name is the parser's.
    graph = """g (float[4] x, int64[2] i, float[2] u) => (float[4] y) {
        a = Relu(x)
        y = ScatterElements <reduction = "max"> (a, i, u)
    }"""
    proto = onnx.load(path := text_model(tmp_path / "m.onnx", graph))
    proto.graph.node[1].name = name
    proto.graph.node[1].metadata_props.add(key=STACK_KEY, value='File "net.py", line 7, in f')
    onnx.save(proto, path)
    error = cli("engine", path, "-o", tmp_path / "m.engine")[2]
    assert f"node {name or 'y'!r} (ScatterElements) at net.py:7: Unsupported reduction" in error


def test_a_failed_build_lists_all_that_is_in_the_way(tmp_path, cli, rtx):
    error = cli("engine", text_model(tmp_path / "m.onnx", SEVERAL), "-o", tmp_path / "e")[2]
    assert all(f"node {name!r}" in error for name in ("shrink", "det", "top"))


def test_a_build_warns_of_what_it_misreads(tmp_path, rtx):
    graph = """g (float[1,1,5,5] x) => (float[] y) {
        y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)
    }"""  # noqa: E501
    built = build.build_engine(text_model(tmp_path / "m.onnx", graph), {}, build.BuildOptions())
    assert "may be wrong at node 'y' (MaxPool)" in built.notes[0]


FOREIGN = "g (float[1,1,2,2] x, float[1,1,1,2] at) => (float[] y) { y = mmcv.grid_sampler(x, at) }"


def test_a_node_without_its_library_is_in_the_way(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("opgraft.cli.doctor.tensorrt_libraries", list)
    path = text_model(tmp_path / "m.onnx", FOREIGN, domains=["mmcv"])
    status, result, _ = cli("doctor", path, "--target", "tensorrt:10.3")
    assert (status, result["passed"]) == (1, False)
    status, result, _ = cli("prepare", path, "-o", tmp_path / "p.onnx", "--target", "tensorrt:10.3")
    assert (status, result["foreign"]) == (0, {"mmcv::grid_sampler": ["y"]})


def test_prepare_fails_if_something_is_still_in_the_way(tmp_path, cli):
    path, ready = text_model(tmp_path / "m.onnx", SEVERAL), tmp_path / "ready.onnx"
    status, result, _ = cli("prepare", path, "-o", ready, "--target", "tensorrt:10.3")
    assert (status, ready.exists()) == (1, True)
    assert {"shrink", "det"} <= {each.split("'")[1] for each in result["blockers"]}
