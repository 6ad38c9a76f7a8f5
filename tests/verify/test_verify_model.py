"""The verifier, on a model."""

import html.parser
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import HAS_OLD_RUNTIME, Lambda, run_python, text_model

import onnxruntime
import opgraft
from opgraft import ops
from opgraft.runtimes import ort
from opgraft.tools.verifier.whole_run import run_whole

FAULTY = Path(__file__).with_name("faulty_ops.py")
MARKUP = '</title></svg><script>alert("x")</script>&amp;$plot\x1b[2J'


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """The wrong kernel is in the middle, and errs too little for the output to show it."""
    slight = runpy.run_path(FAULTY)["library"].slight
    model = Lambda(lambda x: ops.silu(slight(ops.silu(x * 2)).sin() + x).cos())
    opgraft.export(model, torch.zeros(8, 9), path := tmp_path_factory.mktemp("verify") / "m.onnx")
    proto = onnx.load(path)
    next(node for node in proto.graph.node if node.op_type == "slight").name = MARKUP
    onnx.save(proto, path)
    return path


def test_it_names_a_wrong_kernel(cli, planted):
    status, report, _ = cli("verify", planted, "--library", FAULTY)
    first = report["first_divergence"]
    assert (status, first["name"], first["kind"]) == (1, MARKUP, "faulty::slight")
    assert 1e-3 < first["error"] < 2.1e-3
    assert {row["name"]: row["status"] for row in report["checks"] if row["kind"] == "kernel"} == {
        "opgraft::silu": "passed",
        "faulty::slight": "failed",
    }
    device = "CUDA" if ort.has_cuda() else "CPU"
    assert (
        f"opgraft::silu: the kernel of libopgraft_ops.so ran, 2 x on {device}" in report["kernels"]
    )
    assert "faulty::slight: the kernel of libfaulty_ops.so ran, 1 x on CPU" in report["kernels"]


def test_it_says_when_a_body_ran_in_place_of_a_kernel(planted):
    script = "import sys, opgraft.cli; sys.exit(opgraft.cli.main(sys.argv[1:]))"
    output = run_python(script, "verify", planted).stdout
    assert "faulty::slight: no kernel ran, but its function body" in output


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_stands_alone_and_names_stay_text(cli, planted, tmp_path):
    report = cli("verify", planted, "--library", FAULTY, "--html", tmp_path / "page.html")[1]
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert MARKUP.replace("\x1b", "\\x1b") in page.texts
    assert page.tags.count("circle") == len(report["steps"]) + 1
    assert "\x1b" not in str(opgraft.verify(planted))


def test_it_blames_an_overflow_and_not_the_sound_op_behind_it(cli, tmp_path):
    graph = """g (float16[1, 2, 4, 64] x, float16[64, 8] w, float[1, 3, 3, 2] grid)
        => (float16[] y) {
        [harmless] r = Relu(x)
        [culprit] m = MatMul(r, w)
        [sound] s = opgraft.grid_sample(m, grid)
        [last] y = Softsign(s) }"""
    path = text_model(tmp_path / "m.onnx", graph, domains=["opgraft"])
    inputs = {"x": np.full((1, 2, 4, 64), 40.0), "grid": np.zeros((1, 3, 3, 2))}
    np.savez(tmp_path / "in.npz", **inputs, w=np.full((64, 8), 40.0))
    status, report, _ = cli("verify", path, "-i", tmp_path / "in.npz")
    assert (status, report["first_divergence"]["name"]) == (1, "culprit")
    assert "overflow float16; in fp32 they reach 1.02e+05" in report["first_divergence"]["detail"]
    assert opgraft.verify(path, {**inputs, "w": np.ones((64, 8))}).passed


def test_against_an_original(cli, tmp_path):
    graph = """g (float[n, 2, h, w] x) => (float[] y) <float[4] scales = {1, 1, 2, 2}> {
        [first] a = Relu(x)
        [resize] b = Resize<mode = "linear">(a,, scales)
        [last] y = Tanh(b) }"""
    original = text_model(tmp_path / "original.onnx", graph)
    cli("graft", original, "-o", grafted := tmp_path / "grafted.onnx", "--ops", "all")
    assert cli("verify", grafted, "--original", original, "--shapes", "x:2x2x5x7")[0] == 0

    other = text_model(tmp_path / "other.onnx", graph.replace("linear", "cubic"))
    status, report, _ = cli("verify", grafted, "--original", other)
    assert (status, report["first_divergence"]["name"]) == (1, "resize")
    assert cli("verify", grafted, "--original", other, "--tolerance", "0.9")[0] == 0

    renamed = text_model(tmp_path / "renamed.onnx", graph.replace(" y", " z"))
    assert "the original has the outputs ['z']" in cli("verify", grafted, "--original", renamed)[2]


def test_a_pytorch_model_against_its_original():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.Upsample(7, mode="bicubic"))
    x = torch.randn(1, 2, 4, 4)
    grafted = opgraft.graft(model.eval(), x)
    report = opgraft.verify(grafted, x, original=model)
    assert report.passed, str(report)
    assert "opgraft::interpolate: the kernel of" in str(report)
    assert not opgraft.verify(grafted, x, original=Lambda(lambda x: model(x) + 1))


def test_a_node_that_nothing_can_run(cli, tmp_path):
    graph = "g (float[2] x) => (float[2] y) { [odd] y = acme.mystery(x) }"
    status, _, error = cli("verify", text_model(tmp_path / "m.onnx", graph, domains=["acme"]))
    assert status == 2
    assert "acme::mystery" in error


def test_an_original_whose_resize_has_computed_sizes(cli, tmp_path):
    graph = """g (float[1, 2, h, w] x, float[1, 2, 5, 7] like) => (float[1, 2, 5, 7] y) {
        sizes = Shape(like) y = Resize <mode = "linear"> (x, , , sizes) }"""
    original, grafted = text_model(tmp_path / "m.onnx", graph), tmp_path / "grafted.onnx"
    cli("graft", original, "-o", grafted, "--ops", "all")
    status, _, error = cli("verify", grafted, "--original", original, "--shapes", "x:1x2x3x4")
    assert status == 0, error


def statuses(report, kind):
    return [(row.name, row.status) for row in report.checks if row.kind == kind]


def test_a_file_that_does_not_load_fails_although_each_node_runs(tmp_path):
    graph = "g (float[2] x) => (float[2] y) %s { r = Relu(x) y = Neg(r) }"
    original = text_model(tmp_path / "a.onnx", graph % "")
    broken = text_model(tmp_path / "b.onnx", graph % "<int64[2] r>")
    report = opgraft.verify(broken, original=original)
    assert not report.passed
    assert statuses(report, "run") == [("the whole model", "failed")]


def test_a_model_is_no_baseline_for_itself(cli, tmp_path):
    path = text_model(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    for words in ([], ["--original", path]):
        status, report, _ = cli("verify", path, *words)
        assert (status, report["passed"]) == (0, False)
    text = str(opgraft.verify(path))
    assert "nothing was compared" in text
    assert "Passed" not in text
    assert opgraft.verify(path, [np.float32([-1, 2])], expected=[np.float32([0, 2])]).passed


def test_a_kernel_without_a_body_confirms_nothing(cli, tmp_path):
    graph = "g (float[4] x) => (float[4] y%s) { [lone] s = faulty.slight(x) y = Neg(s) %s}"
    path = text_model(tmp_path / "m.onnx", graph % ("", ""), domains=["faulty"])
    status, report, _ = cli("verify", path, "--library", FAULTY)
    assert (status, [row["status"] for row in report["checks"]]) == (1, ["not run"] * 2)

    graph %= (", float[4] z", "z = opgraft.silu(x)")
    report = opgraft.verify(text_model(path, graph, domains=["faulty", "opgraft"]))
    assert statuses(report, "output") == [("y", "not run"), ("z", "passed")]
    assert report.conclusion() == ["Not compared: y (output), faulty::slight (kernel)", "Passed"]


NEAR_TIES = """g (float[1, 3, 16, 16] x, float[256] table) => (float[256] y)
    <float[1, 3, 1, 1] w = {0.3, 0.7, 1.1}, float[1, 1, 1] scale = {1.37}, int64[1] k = {256}> {
    product = Conv(x, w)
    scaled = Mul(product, scale)
    scores = Reshape(scaled, k)
    best, order = TopK(scores, k)
    chosen = Gather(table, order)
    y = %s(chosen) }"""


def test_near_ties_that_a_fusion_reorders_are_no_fault(tmp_path):
    """ONNX Runtime folds the scale into the weights, but only in a run of the whole model."""
    path = text_model(tmp_path / "m.onnx", NEAR_TIES % "opgraft.silu", domains=["opgraft"])
    inputs = {
        "x": (1 + 1e-6 * torch.randn(1, 3, 16, 16)).numpy(),
        "table": np.arange(256.0, dtype="f"),
    }
    unfused = ort.quiet_options()
    unfused.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runs = [opgraft.session(path, options=each).run(None, inputs)[0] for each in (None, unfused)]
    assert not np.allclose(*runs)
    report = opgraft.verify(path, inputs)
    assert statuses(report, "output") == [("y", "passed")]
    assert "in another order" in str(report)
    other = text_model(tmp_path / "other.onnx", NEAR_TIES % "Neg")
    assert statuses(opgraft.verify(path, inputs, original=other), "output") == [("y", "failed")]


def test_a_selection_does_not_excuse_other_values_in_a_whole_run(tmp_path, monkeypatch):
    path = text_model(tmp_path / "m.onnx", NEAR_TIES % "opgraft.silu", domains=["opgraft"])

    def with_one_wrong_value(*args):
        outputs, kernels = run_whole(*args)
        outputs["y"][outputs["y"].argmax()] = 0
        return outputs, kernels

    monkeypatch.setattr("opgraft.tools.verifier.model.run_whole", with_one_wrong_value)
    assert statuses(opgraft.verify(path), "output") == [("y", "failed")]


def test_outputs_that_are_all_nan_confirm_nothing(tmp_path):
    graph = "g (float[2] x) => (float[2] y) { y = Log(x) }"
    path, original = (text_model(tmp_path / name, graph) for name in ("a.onnx", "b.onnx"))
    assert not opgraft.verify(path, [np.float32([-1, -2])], original=original).passed
    assert opgraft.verify(path, [np.float32([-1, 2])], original=original).passed


# faulty.slight errs only above 0.5. In the loops, only the last iteration gets such values.
CALL = "[inner] s = faulty.slight(v)"
SUBGRAPHS = {
    "If": f"""c = Constant<value = bool {{1}}>() y = If(c) <
        then_branch = t () => (float[] s) {{ v = Add(x, x) {CALL} }},
        else_branch = e () => (float[] n) {{ n = Neg(x) }}>""",
    "Loop": f"""n = Constant<value = int64 {{2}}>() last, y = Loop(n, , x) <
        body = b (int64 i, bool go, float[2, 1] v) => (bool on, float[2, 1] w, float[] s) {{
            on = Identity(go) w = Add(v, x) {CALL} }}>""",
    "Scan": f"""zero = Sub(x, x) last, y = Scan(zero, x) <num_scan_inputs = 1,
        body = b (float[2, 1] sum, float[1] item) => (float[2, 1] v, float[2, 1] s) {{
            v = Add(sum, item) {CALL} }}>""",
    "SequenceMap": f"""d = Add(x, x) items = SequenceConstruct(x, d) all = SequenceMap(items) <
        body = b (float[2, 1] v) => (float[2, 1] s) {{ {CALL} }}>
        y = ConcatFromSequence<axis = 0>(all)""",
    "function": "v = Add(x, x) y = own.outer(v)",
}
SUBGRAPHS["If in Loop"] = f"""k = Constant<value = int64 {{1}}>() z = Loop(k, "") <
    body = b (int64 i, bool go) => (bool on, float[] y) {{ on = Identity(go) {SUBGRAPHS["If"]} }}>
    y = Identity(z)"""
FUNCTIONS = f"""
    <domain: "faulty", opset_import: ["": 20]> slight (v) => (s) {{ s = Mul(v, v) }}
    <domain: "own", opset_import: ["faulty": 1]> outer (v) => (s) {{ {CALL} }}"""


def with_subgraph(path, nodes):
    graph = f"g (float[2, 1] x) => (float[] out) {{ {nodes} out = Sign(y) }}"
    return text_model(path, graph + FUNCTIONS, domains=["faulty", "own"])


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_a_wrong_kernel_in_a_subgraph_is_named_although_no_output_shows_it(tmp_path, kind):
    runpy.run_path(FAULTY)
    path = with_subgraph(tmp_path / "m.onnx", SUBGRAPHS[kind])
    report = opgraft.verify(path, [np.full((2, 1), 0.4)])
    assert statuses(report, "output") == [("out", "passed")]
    assert statuses(report, "kernel") == [("faulty::slight", "failed")]
    assert report.first_divergence.name.endswith("inner")
    assert "faulty::slight: the kernel of libfaulty_ops.so ran" in str(report)
    assert opgraft.verify(path, [np.full((2, 1), 0.2)]).passed


def test_a_kernel_in_a_branch_that_is_not_taken_is_reported(tmp_path):
    runpy.run_path(FAULTY)
    path = with_subgraph(tmp_path / "m.onnx", SUBGRAPHS["If"].replace("{1}", "{0}"))
    report = opgraft.verify(path)
    assert not report.passed
    assert "inner: these inputs do not reach its branch or loop" in str(report)


# A graph in which %s stands for a number, and its inputs.
X = {"x": np.float32([1, 2])}
UNUSUAL = {
    "strings": (
        '(string[1] s) => (string[2] t) <string[1] w = {"é%s"}> { t = Concat<axis = 0>(w, s) }',
        {"s": np.array(["é"])},
    ),
    "outputs without a node": ("(float[2] x) => (float[2] x, float w) <float w = {%s}> {}", X),
    "unsorted": ("(float[2] x) => (float[2] y) <float w = {%s}> { y = Neg(a) a = Mul(x, w) }", X),
    "sequences": (
        "(seq(float[n]) s) => (seq(float[n]) t) <float[1] w = {%s}> { t = SequenceInsert(s, w) }",
        {"s": [np.float32([1]), np.float32([1, 2])]},
    ),
    "optionals": (
        """(float[2] x) => (optional(float[2]) none, optional(float[2]) some) <float w = {%s}> {
        none = Optional<type = float[2]>() a = Mul(x, w) some = Optional(a) }""",
        X,
    ),
    "maps": (
        """(float[2] x) => (seq(map(int64, float)) y) <float w = {%s}> { a = Mul(x, w)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(a) }""",
        X,
    ),
    "a map as input": (
        """(map(int64, float) m) => (float[1, 2] y) <float w = {%s}> {
        a = ai.onnx.ml.DictVectorizer<int64_vocabulary = [3, 4]>(m) y = Mul(a, w) }""",
        {"m": {3: 1.0, 4: 2.0}},
    ),
    "random": (
        """(float[2] x) => (float[2] y, float[2] z) <float w = {%s}> {
        r = RandomNormalLike(x) y = Add(r, x) z = Mul(x, w) }""",
        X,
    ),
    "fp16 inside a branch": (
        """(float[2] x) => (float[2] y) <float w = {%s}, float big = {1000.3}, bool c = {1}> {
        y = If(c) <else_branch = e () => (float[2] n) { n = Neg(x) },
            then_branch = t () => (float[2] r) { a = Div(w, big) tiny = Div(a, big)
                big2 = Mul(tiny, x) h = Cast<to = 10>(big2) r = Cast<to = 1>(h) }> }""",
        {"x": np.float32([3, 5])},
    ),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_an_unusual_model_passes_against_its_copy_and_fails_against_another(tmp_path, kind):
    if HAS_OLD_RUNTIME and kind == "optionals":
        pytest.skip("this ONNX Runtime crashes on the model")
    graph, inputs = UNUSUAL[kind]
    path, copy, other = (
        text_model(tmp_path / f"{index}.onnx", "g " + graph % number, domains=["ai.onnx.ml"])
        for index, number in enumerate([2, 2, 3])
    )
    report = opgraft.verify(path, inputs, original=copy)
    assert report.passed, str(report)
    assert not opgraft.verify(path, inputs, original=other).passed
    assert "failed" not in {row.status for row in opgraft.verify(path, inputs).checks}


def test_an_output_that_was_folded_into_an_initializer_is_compared(tmp_path):
    computed = "g () => (float y) <float w = {2}> { y = Neg(w) }"
    original = text_model(tmp_path / "original.onnx", computed)
    for number, is_right in ((-2, True), (2, False)):
        folded = text_model(tmp_path / "m.onnx", f"g () => (float y) <float y = {{{number}}}> {{}}")
        assert opgraft.verify(folded, original=original).passed == is_right
        assert opgraft.verify(original, original=folded).passed == is_right


def test_large_integers_that_are_off_by_one_fail(tmp_path):
    graph = "g (int64[4] x) => (int64[4] y) <int64 n = {%d}> { y = Add(x, n) }"
    right, same, wrong = (
        text_model(tmp_path / f"{index}.onnx", graph % n)
        for index, n in enumerate((5000, 5000, 5001))
    )
    assert opgraft.verify(same, original=right).passed
    assert not opgraft.verify(wrong, original=right).passed
