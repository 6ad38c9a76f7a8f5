"""The verifier, on a model."""

import html.parser
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import Lambda, run_python, text_model

import opgraft
from opgraft import ops
from opgraft.runtimes import ort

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
    assert (
        f"faulty::slight: the kernel of libfaulty_ops.so ran, 1 x on {device}" in report["kernels"]
    )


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
