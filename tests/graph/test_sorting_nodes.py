"""TopK, Unique and the scatters with a reduction: what `graft`, `prepare` and `doctor` do."""

import numpy as np
import onnx
import pytest
from node_checks import assert_node_stays
from sorting_graphs import GRAPHS, model_and_feeds
from support import op_types, plain_session, text_model

import opgraft
from opgraft.graph.tensorrt.target import Target
from opgraft.runtimes import ort
from opgraft.tools.bench.runtime_peers import check_is_stock


@pytest.mark.parametrize("name", GRAPHS)
def test_graft_keeps_the_result_and_doctor_names_it(cli, tmp_path, name):
    (path, feeds), op = model_and_feeds(tmp_path, name), GRAPHS[name][0]
    expected = ort.run(plain_session(path), feeds)
    if name != "in a function":
        report = opgraft.diagnose(path, target="tensorrt:8.6", ask_parser=False)
        assert f"`opgraft graft` replaces it with opgraft::{op}" in str(report)

    cli("graft", path, "-o", grafted := tmp_path / "grafted.onnx")
    assert op in op_types(grafted)
    assert "Expand" not in op_types(grafted)
    for session in (opgraft.session(grafted), plain_session(grafted)):
        np.testing.assert_allclose(ort.run(session, feeds), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", GRAPHS)
def test_prepare_replaces_only_what_that_version_gets_wrong(cli, tmp_path, name):
    (path, _), op = model_and_feeds(tmp_path, name), GRAPHS[name][0]
    is_right_in_10 = name in (
        "TopK of integers",
        "ScatterElements",
        "an expanded index",
        "in a function",
    )
    for target, stays in [("tensorrt:8.6", False), ("tensorrt:10.3", is_right_in_10)]:
        _, result, _ = cli("prepare", path, "-o", ready := tmp_path / "r.onnx", "--target", target)
        assert (op in op_types(ready)) != stays
        assert any(f"as opgraft::{op}, since" in note for note in result["notes"]) != stays
        assert bool(result["libraries"]) != stays
        assert op_types(ready).count("NonZero") == (op == "unique" and target == "tensorrt:8.6")


@pytest.mark.parametrize(
    "k",
    [
        "n = Shape(x) k = Min(n, few)",
        "n = Shape(x) both = Concat <axis = 0> (few, n) k = ReduceMin(both)",
        "k = Identity(given)",
    ],
)
def test_a_computed_k_stays_if_it_is_capped_or_comes_from_data(cli, tmp_path, k):
    graph = f"""g (float[N] x, int64[1] given) => (float[] y) <int64[1] few = {{1000}}> {{
        {k} y, i = TopK(x, k) }}"""
    path = text_model(tmp_path / "m.onnx", graph, 17)
    assert [each["grafted"] for each in cli("graft", path, "-o", path)[1]["nodes"]] == [False]
    cli("prepare", path, "-o", ready := tmp_path / "r.onnx", "--target", "tensorrt:8.6")
    assert "TopK" in op_types(ready)


def test_an_engine_with_a_bundled_op_is_no_peer_in_a_benchmark(tmp_path):
    path, _ = model_and_feeds(tmp_path, "ScatterElements")
    check_is_stock(path, Target.of("tensorrt:10.3"))
    with pytest.raises(opgraft.Error, match="as opgraft::scatter_reduce"):
        check_is_stock(path, Target.of("tensorrt:8.6"))


def test_a_small_top_k_and_a_plain_scatter_stay(cli, tmp_path):
    graph = """g (float[9000] x, int64[2] i, float[2] u) => (float[] y) <int64[1] k = {3840}> {
        v, j = TopK(x, k) y = ScatterElements(v, i, u) }"""
    path = text_model(tmp_path / "m.onnx", graph, 17)
    assert [each["grafted"] for each in cli("graft", path, "-o", path)[1]["nodes"]] == [False]
    cli("prepare", path, "-o", ready := tmp_path / "r.onnx", "--target", "tensorrt:8.6")
    assert op_types(ready) == ["TopK", "ScatterElements"]


@pytest.mark.parametrize(
    ("inputs", "node", "why"),
    [
        ("float[4] x", "Unique <sorted = 0> (x)", "order of first occurrence"),
        ("double[4] x", "Unique(x)", "got float64"),
        (
            "float[4,4] x, int64[2,1] i",
            'ScatterElements <reduction = "add"> (x, i, x)',
            "differ in shape",
        ),
        (
            "float[4] x, int64[4,Q] i",
            'ScatterND <reduction = "add"> (x, i, x)',
            "fixed last extent",
        ),
    ],
)
def test_a_form_that_the_op_lacks_stays(cli, tmp_path, inputs, node, why):
    kind = inputs.partition("[")[0]
    assert_node_stays(cli, tmp_path, f"g ({inputs}) => ({kind}[] y) {{ y = {node} }}", why)


def test_a_coordinate_out_of_range_does_not_reach_another_row(cli, tmp_path):
    graph = """g (float[2,2] x, int64[3,2] i, float[3] u) => (float[] y) {
        y = ScatterND <reduction = "add"> (x, i, u) }"""
    cli("graft", path := text_model(tmp_path / "m.onnx", graph), "-o", path)
    feeds = {
        "x": np.zeros((2, 2), "f"),
        "i": np.array([[0, 2], [1, -3], [-1, -1]]),
        "u": np.ones(3, "f"),
    }
    assert ort.run(opgraft.session(path), feeds)[0].tolist() == [[0, 0], [0, 1]]


def test_the_extents_that_autoware_declares_are_not_believed(cli, tmp_path):
    graph = """g (float[5,2] x, int64[3] p) => (float[5,2] y) {
        y = autoware.SegmentCSR <reduce = "max"> (x, p) }"""
    cli("graft", path := text_model(tmp_path / "m.onnx", graph, domains=["autoware"]), "-o", path)
    assert onnx.load(path).graph.output[0].type.tensor_type.shape.dim[0].dim_value != 5
    feeds = {"x": np.arange(10, dtype="f").reshape(5, 2), "p": np.array([0, 2, 5])}
    assert ort.run(opgraft.session(path), feeds)[0].tolist() == [[2, 3], [8, 9]]
