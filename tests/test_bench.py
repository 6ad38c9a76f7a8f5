"""`opgraft bench`: the sweep, the peers' results, a model's layers and users' own ops."""

import collections
import dataclasses
import math
import os

import numpy as np
import pytest
import torch
from support import EXAMPLES, text_model
from torch.nn import functional

import opgraft
from opgraft.bundled.silu import cases as silu_cases
from opgraft.tools.bench import compare, contender, sweep_report, workers
from opgraft.tools.bench.own_op import own_case
from opgraft.tools.bench.row import Row, Setting
from opgraft.tools.bench.sweep import Draw, select_draws, sweeps
from opgraft.tools.bench.timing import GpuTimer
from opgraft.tools.bench.trial import _compiled

ON_CPU = Setting("cpu", torch.float32, with_compile=False, with_runtimes=False)
ALONE = "--device", "cpu", "--no-compile", "--no-runtimes"
SMALL_DRAWS = [
    "interpolate/59", "interpolate/7", "grid_sample/38", "grid_sample/23", "deform_conv2d/14",
    "roi_align/27", "bev_pool/2", "silu/5", "nms/1", "detection_nms/0", "ms_deform_attn/4",
]  # fmt: skip


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    time = contender.time_on_cpu
    monkeypatch.setattr(contender, "time_on_cpu", lambda function, sets: time(function, sets, 0))


def names(draws):
    return [draw.case(ON_CPU)[0].name for draw in draws]


def row(ours, peer, **more):
    return Row(
        **{"case": "op 1x2", "ours": ours, "copy": 1, "peers": {"PyTorch": peer}}
        | {"error": 0, "is_right": True, **more}
    )


def test_a_case_depends_on_its_name_and_the_seed_alone():
    draws = select_draws([], 40, seed=3)
    assert draws == select_draws([], 60, seed=3)[:40]
    assert names(select_draws([str(draws[-1])], 40, seed=3)) == names(draws[-1:])
    assert len(set(names(draws)) & set(names(select_draws([], 40, seed=4)))) <= 1


def test_the_ops_get_their_shares():
    counts = collections.Counter(draw.op for draw in select_draws([], 300, seed=0))
    total = sum(each.share for each in sweeps().values())
    assert all(abs(counts[op] - 300 * x.share / total) <= 1 for op, x in sweeps().items())
    assert {draw.op for draw in select_draws(["silu", "nms"], 9, seed=0)} == {"silu", "nms"}


def test_the_draws_cover_modes_types_layouts_and_single_channels():
    drawn = [Draw("interpolate", index).case(ON_CPU) for index in range(105)]
    shapes = [case.make_inputs(torch.float32, "meta", 0)[0].shape for case, _ in drawn]
    assert len({case.arguments["mode"] for case, _ in drawn}) == 7
    assert len({(setting.dtype, setting.channels_last) for _, setting in drawn}) == 6
    assert {len(shape) for shape in shapes} == {3, 4, 5}
    assert {1, 3, 256} <= {shape[1] for shape in shapes}


def test_no_draw_overflows_pytorchs_pooling_kernel():
    case, _ = Draw("interpolate", 523, seed=2).case(ON_CPU)
    assert not case.name.startswith("area 1x1x181118 to 45279")


def test_a_sweep_checks_every_op_and_prints_each_case_as_it_finishes(cli, device):
    status, result, log = cli("bench", "--sweep", *SMALL_DRAWS, *ALONE[2:], "--device", device)
    assert status == 0
    assert [line.partition(":")[0] for line in log.splitlines()] == SMALL_DRAWS
    assert {name.partition("/")[0] for name in SMALL_DRAWS} <= result["spread"].keys()
    for case in result["cases"]:
        assert case["speedup"] == pytest.approx(min(case["peers"].values()) / case["ours"])
        assert case["peer_errors"].keys() == case["peers"].keys()


@pytest.mark.slow
def test_a_sweep_runs_in_several_processes(cli, device):
    words = "bench", "--sweep", *SMALL_DRAWS[:2], *ALONE[2:], "--device", device, "--jobs", 2
    status, result, _ = cli(*words)
    assert (status, {case["name"] for case in result["cases"]}) == (0, set(SMALL_DRAWS[:2]))


@pytest.mark.slow
def test_fixed_cases_keep_their_order_in_several_processes(cli):
    words = "bench", "bev_pool 6x59", "nms 5000", "silu", *ALONE[2:], "--device", "cpu"
    (_, alone, _), (status, shared, _) = cli(*words), cli(*words, "--jobs", 2)
    assert status == 0
    assert len(alone["cases"]) >= 3
    assert [row["case"] for row in shared["cases"]] == [row["case"] for row in alone["cases"]]


@pytest.mark.slow
def test_more_cases_than_the_processes_hold_are_each_measured_once(monkeypatch):
    monkeypatch.setattr(workers, "_MAX_PREPARED", 1)
    draws = select_draws(SMALL_DRAWS[:5], 0, 0)
    finished = [str(draw) for draw, _ in workers.measure_all(draws, ON_CPU, 2, 0.01)]
    assert sorted(finished) == sorted(SMALL_DRAWS[:5])


@pytest.mark.slow
def test_the_death_of_a_process_is_an_error():
    class Fatal:
        def __reduce__(self):
            return os._exit, (1,)

    with pytest.raises(opgraft.Error, match="a process died"):
        list(workers.measure_all([Fatal(), Fatal()], ON_CPU, 2, 0.01))


def test_a_sweep_does_not_wait_for_the_export_of_large_uneven_windows():
    case, setting = Draw("interpolate", 39).case(dataclasses.replace(ON_CPU, with_runtimes=True))
    assert case.name.startswith("area 1x8x1269x310 to 6x6")
    found = compare.measure(case, dataclasses.replace(setting, dtype=torch.float32))
    assert list(found.peers) == ["PyTorch"]
    assert "uneven window" in found.absent["the export of the peer"]


def test_the_report_puts_the_worst_first_and_counts_a_microsecond_as_level():
    rows = {
        "a/0": row(10, 80),
        "a/1": row(1.8, 0.9),
        "b/0": row(100, 90),
        "b/1": row(100, 96),
        "b/2": row(1, 4, is_right=False),
    }
    data, text = sweep_report.report(rows)
    assert [case["name"] for case in data["cases"]] == ["b/2", "b/0", "a/1", "b/1", "a/0"]
    assert [case["name"] for case in data["cases"] if case["loses"]] == ["b/0"]
    assert data["spread"]["a"]["geometric mean"] == pytest.approx(2)
    assert [data["spread"]["all"][x] for x in ("worst", "median", "best")] == [0.5, 0.96, 8]
    assert text.index("WRONG") < text.index("loses") < text.index("a/0")


def test_a_peer_meets_the_op_in_its_own_runtime():
    peers = {"PyTorch": 30, "TensorRT plugin": 40}
    assert row(10, 0, peers=peers).speedup == 3
    assert row(10, 0, peers=peers, ours_in_tensorrt=20).speedup == 2


def test_an_inexact_peer_is_marked_and_still_counts():
    def sloppy(x):
        return functional.silu(x) if x.dtype != torch.bfloat16 else x

    case = dataclasses.replace(silu_cases.CASES[-1], peer=sloppy)
    found = compare.measure(case, dataclasses.replace(ON_CPU, dtype=torch.bfloat16))
    assert (found.is_right, found.is_inexact("PyTorch"), found.speedup < 1) == (True, True, True)
    assert "*" in sweep_report.line("silu/0", found)


@pytest.mark.parametrize(
    ("found", "exact", "error"),
    [
        ([3, 5], [3, 4], 0.2),
        ([math.nan, 4], [3, 4], math.inf),
        ([3, math.inf, math.nan], [3, math.inf, math.nan], 0),
        ([3, 4], [math.nan, 4], math.inf),
        ([3], [3, 3], math.inf),
    ],
)
def test_the_error_of_a_result(found, exact, error):
    assert contender.relative_error(torch.tensor(found), torch.tensor(exact)) == error


def test_no_peer_falls_back_to_eager_after_many_cases(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    for size in range(2, 12):
        _compiled(functional.silu)(torch.zeros(size))
    assert len(graphs) == 10


def test_between_convolutions():
    case = Draw("interpolate", 59).case(ON_CPU)[0]
    setting = dataclasses.replace(ON_CPU, between_convolutions=True)
    assert compare.measure(case, setting).is_right
    wrong = dataclasses.replace(case, ours=lambda x, **arguments: 2 * case.op(x, **arguments))
    assert compare.measure(wrong, setting).error == pytest.approx(1)


def test_a_models_layers_are_timed_before_and_after(cli, tmp_path):
    graph = """g (float[1, 8, 64, 64] x) => (float[] y) <float[4] scales = {1, 1, 2, 2}> {
        z = Relu(x)
        y = Resize<mode = "cubic">(z,, scales) }"""
    status, result, _ = cli("bench", text_model(tmp_path / "m.onnx", graph), "--ops", "interpolate")
    slowest = [
        max(result[side]["layers"], key=lambda layer: layer["microseconds"])["name"]
        for side in ("before", "after")
    ]
    assert (status, "Resize" in slowest[0], "interpolate" in slowest[1]) == (0, True, True)


def test_only_a_models_numbers_are_compared_and_a_tie_is_no_failure(cli, tmp_path, monkeypatch):
    graph = """g (float[1, 1, 8, 8] x) => (string[1] label, seq(float) rows, int64[] order)
        <float[4] scales = {1, 1, 1.5, 1.5}, int64[1] k = {12}, string[1] cat = {"cat"}> {
        label = Identity(cat)
        flat = Constant<value = float[1, 1, 1, 1] {0.7}>()
        zeros = Sub(x, x)
        level = Add(zeros, flat)
        y = Resize<mode = "cubic">(level,, scales)
        rows = SplitToSequence(y)
        best, order = TopK(y, k) }"""
    monkeypatch.setattr("opgraft.tools.bench.model.time_on_cpu", lambda *_: 1.0)
    monkeypatch.setattr("opgraft.tools.bench.model.default_target", lambda: "onnxruntime")
    status, _, error = cli("bench", path := text_model(tmp_path / "m.onnx", graph))
    assert status == 0, error
    words = ["--target", "onnxruntime", "--measure", "--device", "cpu"]
    assert cli("graft", path, "-o", path, *words)[0] == 0


def test_an_own_op_is_timed_against_its_reference(cli, device, masked_pool):
    status, result, _ = cli("bench", EXAMPLES / "masked_pool.py", *ALONE[2:], "--device", device)
    assert status == 0, result
    [case] = result["cases"]
    assert list(case["peers"]) == ["reference"]


@pytest.mark.gpu
def test_an_own_ops_reference_is_compiled_too(samples):
    case = own_case(samples.mix, "cuda", torch.float32, {}, {"a": [64, 3], "b": [64, 3]})
    found = compare.measure(case, Setting("cuda", torch.float32, with_runtimes=False))
    assert found.peer_errors.keys() == {"reference", "compiled"}
    assert max(found.peer_errors.values()) < 1e-6


@pytest.mark.parametrize(
    ("name", "attributes", "shapes"),
    [
        ("affine", {}, {"x": [9, 4], "scale": [4]}),
        ("tile", {}, {"x": [2, 3], "size": [7, 9]}),
        ("normalize", {"mean": [0.5, -2.0], "negated": [1]}, {"x": [5, 4]}),
        ("lookup", {"table": [0.5, -2.0]}, {"index": [5, 2]}),
        ("positives", {}, {"x": [50]}),
        ("join", {}, {}),
        ("append", {}, {"rows": [900, 3], "keys": [9, 3], "values": [9, 3], "start": [1]}),
        ("float8", {}, {"x": [50], "like": [50]}),
    ],
)
def test_own_ops_of_every_kind(device, samples, name, attributes, shapes):
    case = own_case(getattr(samples, name), device, torch.float32, attributes, shapes)
    assert compare.measure(case, dataclasses.replace(ON_CPU, device=device)).is_right


@pytest.mark.slow
def test_a_traced_function_is_timed_in_the_type_that_it_takes(cli, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import opgraft, torch\n"
        "def peaks(pair, *, gain=2.0): return {'y': (pair[0] + gain * pair[1]).cummax(1)[0]}\n"
        "opgraft.from_torch(peaks, (torch.rand(2, 3, 5).half().unbind(),), name='timed::peaks')"
    )
    status, result, _ = cli("bench", path, "peaks", *ALONE)
    assert (status, result["cases"][0]["dtype"]) == (0, "float16")


def test_an_own_op_takes_inputs_from_files_and_fails_if_it_is_wrong(samples, tmp_path, monkeypatch):
    np.savez(path := tmp_path / "in.npz", a=np.ones((4, 3)), b=np.ones((4, 3)))
    monkeypatch.setattr(samples.mix, "reference", lambda a, b: a + 3 * b)
    case = own_case(samples.mix, "cpu", torch.float32, {}, {}, [str(path)])
    found = compare.measure(case, ON_CPU)
    assert (found.case, found.error, found.is_right) == ("mix 4x3, 4x3", 0.5, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep", "warp"], "the ops are bev_pool"),
        (["--sweep", "silu/x"], "expected OP or OP/NUMBER"),
        (["--sweep", "--dtype", "fp16"], "does not go with --dtype"),
        (["--sweep", "--toolkit"], "does not go with --toolkit"),
        (["--sweep", "--cases", "0"], "--cases must be at least 1"),
        (["silu", "--seed", "1"], "go with --sweep"),
        (["silu", "--shapes", "x:4"], "an op of your own"),
        (["nms", "--between-convolutions"], "takes an image"),
        ([EXAMPLES / "masked_pool.py", "--shapes", "z:4"], "has the inputs"),
        ([EXAMPLES / "masked_pool.py", "masked_pool", "silu"], "found no op 'silu'"),
        (["model.onnx", "--channels-last"], "leave out --channels-last"),
        (["missing.cu"], "missing.cu"),
    ],
)
def test_refusals(cli, words, message):
    status, _, error = cli("bench", *words)
    assert (status, message in error) == (2, True), error


def test_idle_flags_that_the_release_takes_get_a_warning(cli, tmp_path, caplog):
    assert cli("bench", "silu", "--ops", "silu", *ALONE)[0] == 0
    assert "run `opgraft bench silu`" in caplog.text
    path = text_model(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Relu(x) }")
    assert cli("bench", path, "--toolkit")[0] == 0
    assert "leave out --toolkit" in caplog.text


@pytest.mark.tensorrt
def test_tensorrts_layers_and_plugins_are_checked_peers(cli):
    status, result, _ = cli("bench", "ms_deform_attn decoder 1x300", "--no-compile")
    [case] = result["cases"]
    assert status == 0
    assert case["ours_in_tensorrt"] > 0
    assert case["peer_errors"]["TensorRT plugin"] < 0.1


@pytest.mark.ort_cuda
def test_onnx_runtimes_cuda_kernels_are_checked_peers(cli):
    [case] = cli("bench", "--sweep", "interpolate/59", "--no-compile")[1]["cases"]
    assert case["peers"]["ONNX Runtime"] > 0
    assert case["peer_errors"]["ONNX Runtime"] < 2e-3


@pytest.mark.gpu
def test_timing_goes_on_after_a_call_that_no_graph_can_capture():
    timer, sets = GpuTimer(0.01), [(torch.ones(1, device="cuda"),)]
    timer.in_graph(torch.clone, sets)
    with pytest.raises(RuntimeError):
        timer.in_graph(lambda _: torch.cuda.synchronize(), sets)
    assert torch.rand(1, device="cuda") < 1
    assert timer.in_graph(torch.clone, sets) > 0
