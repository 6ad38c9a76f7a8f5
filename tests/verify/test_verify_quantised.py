"""The verifier allows a quantised value one step, and no more."""

import numpy as np
import pytest
from support import text_model

import opgraft


def test_a_grafted_resize_between_coarse_steps(cli, tmp_path):
    """Many results are ties, and the layers after them amplify each that falls the other way."""
    graph = """g (float[1, 2, 32, 32] x) => (float[1, 2, 64, 64] y, int8[1, 2, 64, 64] c)
        <float[2] step = {0.73, 0.41}, int8[2] zero = {0, 0}, float[4] scales = {1, 1, 2, 2},
         float fine = {0.01}, int8 origin = {0}> {
        q = QuantizeLinear(x, step, zero)
        a = DequantizeLinear(q, step, zero)
        b = Resize<mode = "linear">(a, , scales)
        c = QuantizeLinear(b, step, zero)
        d = DequantizeLinear(c, step, zero)
        e = Sin(d)
        f = QuantizeLinear(e, fine, origin)
        y = DequantizeLinear(f, fine, origin) }"""
    stock, grafted = text_model(tmp_path / "stock.onnx", graph), tmp_path / "grafted.onnx"
    cli("graft", stock, "-o", grafted, "--ops", "interpolate")
    x = {"x": np.random.default_rng(0).standard_normal((1, 2, 32, 32), np.float32)}
    results = [opgraft.session(each).run(["y"], x)[0] for each in (stock, grafted)]
    assert opgraft.relative_error(*results) > 5e-2
    report = opgraft.verify(grafted, x, original=stock)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("steps", "every", "passes"), [(1, 4, True), (-1, 64, True), (2, 16, False), (1, 2, False)]
)
@pytest.mark.parametrize("output", ["int8[64] q", "float[64] y"])
def test_one_step_in_few_elements(tmp_path, output, steps, every, passes):
    graph = f"""g (float[64] x) => ({output}) <float step = {{0.5}}, int8 zero = {{0}}> {{
        q = QuantizeLinear(x, step, zero)
        y = DequantizeLinear(q, step, zero) }}"""
    path, x = text_model(tmp_path / "m.onnx", graph), np.linspace(-1, 1, 64, dtype=np.float32)
    [expected] = opgraft.session(path).run(None, {"x": x})
    expected[::every] += steps if output.startswith("int8") else steps / 2
    assert opgraft.verify(path, [x], expected=[expected]).passed == passes


def test_a_weight_that_is_one_step_off_fails(tmp_path):
    graph = """g (float[4] x) => (float[4] y) <float step = {0.5}, int8[4] w = {1, 2, 3, LAST}> {
        d = DequantizeLinear(w, step)
        y = Mul(x, d) }"""
    paths = [text_model(tmp_path / f"{n}.onnx", graph.replace("LAST", n)) for n in "45"]
    report = opgraft.verify(paths[0], [np.ones(4, np.float32)], original=paths[1])
    assert report.first_divergence.kind == "DequantizeLinear"
