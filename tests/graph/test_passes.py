"""What graft and fold do to a model's structure, and what they keep."""

import gc
import time

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import op_types, plain_session, run_python, run_session, text_model
from torch.nn import functional

import opgraft
from opgraft.graph.files import load_model
from opgraft.graph.graft import graft_model
from opgraft.graph.inference import Inference, ValueInfo
from opgraft.graph.lower import lower
from opgraft.runtimes.fold import fold

NESTED = """
g (float[n, 2, h, w] x, bool flag) => (float[n, 2, ?, ?] y) <int64 twice = {2}> {
    first = local.Upscale<how = "linear">(x)
    chosen = If(flag) <
        then_branch = yes () => (float[] a) { a = SiLU(first) },
        else_branch = no () => (float[] b) { b = local.Outer(first) }>
    y = Loop(twice,, chosen) <body =
        step (int64 i, bool go, float[?,?,?,?] in) => (bool on, float[] out) {
            on = Identity(go)
            out = SiLU(in) }>
}
<domain: "local", opset_import: ["": 20]>
Upscale <how> (x) => (y) {
    scales = Constant<value = float[4] {1, 1, 2, 2}>()
    y = Resize<mode: string = @how>(x,, scales)
}
<domain: "local", opset_import: ["": 20, "local": 1]>
Outer (x) => (y) { y = local.Upscale<how = "nearest">(x) }
"""


def every_type(path):
    return [node.op_type for node in ir.traversal.RecursiveGraphIterator(ir.load(path).graph)]


def test_subgraphs_and_functions(cli, tmp_path):
    path = text_model(tmp_path / "m.onnx", NESTED, domains=["local"])
    nodes = cli("graft", path, "-o", path, "--ops", "all")[1]["nodes"]
    assert [node["grafted"] for node in nodes] == [True] * 4
    assert cli("fold", path, "-o", path)[0] == 0
    assert not {"SiLU", "Resize", "Upscale", "Outer"} & set(every_type(path))

    x, session = torch.randn(2, 2, 3, 5), opgraft.session(path)
    first = functional.interpolate(x, scale_factor=2, mode="bilinear")
    branches = {True: functional.silu(first), False: functional.interpolate(first, None, 2)}
    for flag, chosen in branches.items():
        expected = functional.silu(functional.silu(chosen))
        torch.testing.assert_close(run_session(session, x, torch.tensor(flag)), expected)
    assert cli("verify", path)[0] == 0


@pytest.mark.parametrize("command", ["graft", "fold"])
@pytest.mark.parametrize("options", [[], ["--ops", "all"]])
def test_a_second_run_changes_nothing(cli, tmp_path, command, options):
    path = text_model(tmp_path / "m.onnx", NESTED, domains=["local"])
    cli("graft", path, "-o", path, *options)
    words = [command, path, "-o", path, *(options if command == "graft" else [])]
    if command == "fold":
        cli(*words)
    once = path.read_bytes()
    assert cli(*words)[0] == 0
    assert path.read_bytes() == once


def test_names_metadata_and_dynamic_dimensions_survive(cli, tmp_path):
    graph = """g (float[batch, 2, height, width] x) => (float[batch, 2, tall, wide] y)
        <float[4] scales = {1, 1, 2, 2}> {
        ["größer/1"] big = Resize(x,, scales)
        [last] y = Relu(big) }"""
    model = onnx.load(path := text_model(tmp_path / "m.onnx", graph))
    model.producer_name, model.model_version = "acme", 7
    for part in (model, model.graph, model.graph.node[0], model.graph.input[0]):
        part.doc_string = "about it"
        part.metadata_props.add(key="owner", value="acme")
    onnx.save(model, path)
    cli("graft", path, "-o", path, "--ops", "interpolate")
    cli("fold", path, "-o", path)

    after = onnx.load(path)
    assert [(node.op_type, node.name, node.output[0]) for node in after.graph.node] == [
        ("interpolate", "größer/1", "big"),
        ("Relu", "last", "y"),
    ]
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    assert (after.producer_name, after.model_version) == ("acme", 7)
    for part in (after, after.graph, after.graph.node[0]):
        assert part.doc_string == "about it"
        assert {each.key: each.value for each in part.metadata_props}["owner"] == "acme"


def test_grafting_beside_a_node_that_has_a_body(cli, tmp_path):
    """The function that fitted the first node must not be left to stand for the second."""
    graph = """g (float[1, 1, 2, 2] x) => (float[] y) <int64[4] to = {1, 1, 3, 3}> {
        between = mmdeploy.TRTBicubicInterpolate<scale_factor = [2.0, 2.0]>(x)
        y = Resize<mode = "linear">(between,,, to) }"""
    path, x = text_model(tmp_path / "m.onnx", graph, domains=["mmdeploy"]), torch.randn(1, 1, 2, 2)
    cli("graft", path, "-o", path)
    expected = run_session(plain_session(path), x)
    cli("graft", path, "-o", path, "--ops", "all")
    assert [each.domain for each in onnx.load(path).functions] == ["opgraft.bodies"] * 2
    cli("lower", path, "-o", path)
    torch.testing.assert_close(run_session(plain_session(path), x), expected)


def test_fold_infers_shapes_by_an_ops_rule(cli, tmp_path, masked_pool):
    graph = """g (float[n, 3, 9, 8] x, int32[n, 9, 8] mask) => (float[] z, int64[2] size)
        <int64[2] last = {2, 3}> {
        y, count = demo.masked_pool<stride = 4>(x, mask)
        z = Relu(y)
        shape = Shape(z)
        size = Gather(shape, last) }"""
    path = text_model(tmp_path / "m.onnx", graph, domains=["demo"])
    assert cli("fold", path, "-o", path)[1]["folded"] == {"Gather": 1}
    model = ir.load(path)
    shapes = {x.name: (x.dtype.name, str(x.shape)) for node in model.graph for x in node.outputs}
    assert shapes["count"] == ("INT32", "[n,3,2]")
    assert shapes["z"] == ("FLOAT", "[n,3,3,2]")
    assert model.graph[-1].attributes["value"].value.numpy().tolist() == [3, 2]


@pytest.mark.parametrize(
    ("opset", "node", "dtype", "dims"),
    [
        (16, "GreaterOrEqual(x, gain)", "BOOL", ["n", 4, 1, 4]),
        (16, "LessOrEqual(gain, x)", "BOOL", ["n", 4, 1, 4]),
        (21, "GroupNormalization<num_groups = 2>(x, gain, gain)", "FLOAT", ["n", 4, 1, 1]),
        (13, "MeanVarianceNormalization(x)", "FLOAT", ["n", 4, 1, 1]),
        (9, "Compress(x, mask)", "FLOAT", None),
    ],
)
def test_inference_passes_nodes_that_onnx_has_no_rule_for(tmp_path, opset, node, dtype, dims):
    graph = f"""g (float[n, 4, 1, 1] x, float[4] gain, bool[4] mask) => (float[] z) {{
        y = {node}
        z = Cast<to = 1>(y) }}"""
    model = ir.load(text_model(tmp_path / "m.onnx", graph, opset))
    inference = Inference(model)
    first, _ = inference.walk(model.graph)
    assert inference[first.outputs[0]] == ValueInfo(ir.DataType[dtype], dims)


def test_fold_runs_the_cpu_kernels(cli, tmp_path, samples):
    """Neither op has a body here, and the second has an output whose size depends on its data."""
    graph = """g (float[n] x) => (float[] y) <float[4] table = {-1, 2, -3, 4}> {
        mixed = test.mix<plugin_version = "2", weight = 0.5>(table, table)
        kept, count = test.positives(mixed)
        y = Concat<axis = 0>(x, kept) }"""
    path = text_model(tmp_path / "m.onnx", graph, domains=["test"])
    assert len(cli("fold", path, "-o", path)[1]["folded"]) == 2
    assert op_types(path) == ["Concat"]
    assert run_session(plain_session(path), torch.ones(1)).tolist() == [1, 3, 6]


def test_fold_leaves_what_is_not_constant(cli, tmp_path):
    graph = """g (float[2] overridable) => (float[] a, float[] b, float[] c, float[] d)
        <float[2] overridable = {1, 2}, float[2] fixed = {1, 2}, int64[2] huge = {99999, 99999}> {
        a = Relu(overridable)
        b = RandomUniformLike(fixed)
        c = acme.unknown(fixed)
        d = ConstantOfShape(huge) }"""
    path = text_model(tmp_path / "m.onnx", graph, domains=["acme"])
    assert cli("fold", path, "-o", path)[:2] == (0, {"output": str(path), "folded": {}})


def chain(path, length):
    links = (
        f"a{i} = SiLU(x{i}) k{i} = Shape(a{i}) b{i} = Resize(a{i},,, k{i}) c{i} = Neg(w)"
        f" x{i + 1} = Add(b{i}, c{i})"
        for i in range(length)
    )
    head = f"g (float[n, 2, 4, 4] x0) => (float[] x{length}) <float w = {{1}}>"
    return text_model(path, f"{head} {{ {' '.join(links)} }}")


def test_time_grows_as_the_model_does(tmp_path):
    def seconds(length):
        model = load_model(chain(tmp_path / "m.onnx", length))
        gc.collect()
        times, start = [], time.process_time()
        model = graft_model(model, ops=["all"])[0]
        times.append(time.process_time())
        assert fold(model)["Neg"] == length
        times.append(time.process_time())
        assert sum(lower(model).values()) == 2 * length
        return np.diff([start, *times, time.process_time()])

    seconds(2)
    # A quadratic pass would take 100 times as long. This leaves room for a busy machine.
    assert (seconds(600) / seconds(60)).max() < 25


@pytest.mark.parametrize("command", ["graft", "fold", "lower"])
def test_external_weights_are_never_all_in_memory(tmp_path, command):
    count, size = 12, 1 << 26
    with open(tmp_path / "weights", "wb") as file:
        file.truncate(count * size)
    adds = " ".join(f"x{i + 1} = Add(x{i}, w{i})" for i in range(count))
    graph = f"g (float[1] x) => (float[] x{count}) {{ x0 = opgraft.silu(x) {adds} }}"
    model = onnx.load(path := text_model(tmp_path / "m.onnx", graph, domains=["opgraft"]))
    for i in range(count):
        weights = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[size // 4])
        weights.data_location = onnx.TensorProto.EXTERNAL
        for key, value in {"location": "weights", "offset": i * size, "length": size}.items():
            weights.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
    script = """
        import re, sys, opgraft.cli
        assert opgraft.cli.main(sys.argv[1:]) == 0
        assert "torch" not in sys.modules
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    peak = 1024 * int(run_python(script, command, path, "-o", tmp_path / "out").stdout.split()[-1])
    assert (tmp_path / "out.data").stat().st_size == count * size
    (tmp_path / "out.data").unlink()
    assert peak < count * size / 2


@pytest.mark.slow
def test_bench_times_a_model_before_and_after(cli, tmp_path):
    graph = """g (float[n, 8, h, w] x) => (float[] y) <float[4] scales = {1, 1, 2, 2}> {
        y = Resize<mode = "cubic">(x,, scales) }"""
    path = text_model(tmp_path / "m.onnx", graph)
    status, result, _ = cli("bench", path, "--shapes", "x:1x8x64x64", "--ops", "interpolate")
    assert (status, result["decisions"][0]["grafted"]) == (0, True)
    assert min(result["before"]["milliseconds"], result["after"]["milliseconds"]) > 0
    assert result["error"] < 1e-5


@pytest.mark.parametrize(
    ("dims", "first"), [("n, 1, h, w", "Relu(like)"), ("1, 1, h, w", "Conv(like, one)")]
)
def test_shapes_from_before_the_inputs_were_made_dynamic_are_dropped(cli, tmp_path, dims, first):
    graph = f"""g (float[1,1,2,2] x, float[{dims}] like) => (float[] y)
        <float[1,1,1,1] one = {{1}}, float[1,1,4,4] features> {{
        features = {first}
        size = Shape(features)
        y = Resize<mode = "cubic">(x,,, size) }}"""
    path = text_model(tmp_path / "m.onnx", graph)
    assert cli("graft", path, "-o", path)[1]["nodes"][0]["grafted"]
    y = run_session(opgraft.session(path), torch.rand(1, 1, 2, 2), torch.rand(1, 1, 5, 7))
    assert y.shape == (1, 1, 5, 7)
