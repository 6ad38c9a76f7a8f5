"""An export with dynamic sizes is compared with PyTorch at other sizes."""

import math

import pytest
import torch
from support import Lambda, text_model
from torch.export import Dim
from torch.nn import functional

import opgraft
from opgraft.graph.files import load_model
from opgraft.runtimes.trt.compare import is_affordable
from opgraft.runtimes.trt.package import find_builder
from opgraft.runtimes.trt.profile import make_profile

X = torch.rand(2, 1, 28, 42)
FREE = {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


def frozen_size(x):
    size = int(x.shape[2] // 14 * 14), int(x.shape[3] // 14 * 14)  # Freezes.
    return functional.interpolate(x, size, mode="bilinear")


def frozen_scale(x):
    scale = x.shape[2] // 14 / 7
    return functional.interpolate(x[..., :7, :7], scale_factor=scale, mode="bicubic")  # Freezes.


def frozen_factor(x):
    return x * float(int(x.shape[3] // 14))  # Freezes.


def distant_branch(x):
    return x * 2 if x.shape[3] > 300 else x + 1  # Freezes.


def rare_branch(x):
    return x * 2 if x.shape[2] % 25 == 0 else x + 1  # Freezes.


def unrolled_batch(x):
    return torch.stack([x[index] + index for index in range(x.shape[0])])  # Freezes.


@pytest.mark.parametrize(
    ("function", "axes", "node"),
    [
        (frozen_size, FREE, "Resize"),
        pytest.param(
            frozen_scale,
            FREE,
            "",
            marks=pytest.mark.skipif(
                torch.__version__ < "2.12", reason="its exporter refuses this"
            ),
        ),
        (frozen_factor, FREE, "Mul"),
        (distant_branch, {3: Dim("width", max=400)}, "Add"),
        (rare_branch, FREE, "Add"),
        (unrolled_batch, {0: Dim("batch", max=8)}, ""),
    ],
)
@pytest.mark.slow
def test_export_names_the_line_that_froze_a_size(tmp_path, function, axes, node):
    message = rf"froze .*shape\[\d\].* at .*test_dynamic_sizes.py:\d+ `.*# Freezes.`.*{node}"
    with pytest.raises(opgraft.Error, match=message):
        opgraft.export(Lambda(function), torch.zeros_like(X), tmp_path / "m.onnx", ((axes,),))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_compile_and_verify_compare_too_unless_turned_off():
    model, options = Lambda(frozen_size), {"dynamic_shapes": ((FREE,),)}
    with pytest.raises(opgraft.Error, match="# Freezes"):
        opgraft.compile(model, X, **options)
    fast = opgraft.compile(model, X, "onnxruntime", check_sizes=False, **options)
    torch.testing.assert_close(fast(X), model(X))
    report = opgraft.verify(model, X, **options)
    assert not report.passed
    assert "# Freezes" in str(report)
    assert opgraft.verify(model, X, check_sizes=False, **options).passed


def test_sizes_that_pytorch_refuses_are_no_fault():
    model = Lambda(lambda x: x + functional.max_pool2d(x, 8).repeat(1, 1, 8, 8))
    fast = opgraft.compile(
        model, torch.rand(1, 1, 32, 48), "onnxruntime", dynamic_shapes=((FREE,),)
    )
    assert "equals PyTorch at" in fast.description


def test_a_huge_range_is_compared_only_in_part():
    lengths = []

    class Attention(torch.nn.Module):
        def forward(self, x, *, ids):
            if type(x) is torch.Tensor:
                lengths.append(len(x))
            return (x @ x.T).softmax(1) @ x[ids]

    length = {0: Dim("length", min=3, max=10**9)}
    report = opgraft.verify(
        Attention().eval(),
        torch.rand(8, 2),
        kwargs={"ids": torch.arange(8) % 3},
        dynamic_shapes={"x": length, "ids": length},
    )
    assert report.passed
    assert min(lengths) == 3
    assert 100 < max(lengths) <= 2048
    assert [x.name for x in report.checks if x.status == "not run"] == [
        f"x.shape[0] > {max(lengths)}"
    ]


def test_a_random_model_is_compared_in_its_shapes(tmp_path, caplog):
    opgraft.export(Lambda(torch.rand_like), X, tmp_path / "m.onnx", ((FREE,),))
    assert "not compared at any size, in values" in caplog.text


SLICED = """g (float[1, n] x) => (float[1, n] y) <float[1, 4] table = {1, 2, 3, 4}> {
    zeros = Constant<value_ints = [0, 0]>()
    shape = Shape(x)
    part = Slice(table, zeros, shape)
    [limited] y = Add(x, part) }"""


@pytest.mark.parametrize(
    ("longest", "flags", "status"), [(4, [], 0), (6, [], 1), (6, ["--no-check-sizes"], 0)]
)
def test_the_engine_command_checks_both_ends(cli, tmp_path, longest, flags, status):
    if find_builder() is None:
        pytest.skip("needs TensorRT or TensorRT-RTX")
    path, engine = text_model(tmp_path / "m.onnx", SLICED), tmp_path / "m.engine"
    shapes = ["--minShapes=x:1x2", "--optShapes=x:1x3", f"--maxShapes=x:1x{longest}"]
    found, result, _ = cli("engine", path, "-o", engine, *shapes, *flags)
    assert (found, engine.exists()) == (status, status == 0)
    assert len(result["findings"]) == (1 if flags else 3)
    assert ("limited" in result["findings"][-1]["detail"]) == bool(status)


@pytest.mark.parametrize(("longest", "expected"), [(1000, True), (100_000, False)])
def test_the_max_shapes_are_judged_by_the_largest_tensor(tmp_path, longest, expected):
    graph = """g (float[n, 2] x) => (float[n, 2] y) {
        turned = Transpose(x)
        scores = MatMul(x, turned)
        y = MatMul(scores, x) }"""
    profile = make_profile({"x": (1, 2)}, {"x": (8, 2)}, {"x": (longest, 2)})
    assert is_affordable(load_model(text_model(tmp_path / "m.onnx", graph)), profile) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.where(torch.rand(x.shape[0], 1) < 0.02, -x, x),
        lambda x: functional.layer_norm(x, (4,)).sum(-1),  # Only rounding errors are left.
    ],
)
def test_agreement_by_luck_on_the_example_is_no_fault_of_other_sizes(tmp_path, function):
    axes = {0: Dim("batch", max=512)}
    opgraft.export(Lambda(function), torch.zeros(2, 4), tmp_path / "m.onnx", ((axes,),))


def compiled(function, axes, *examples, **options):
    shapes = ((axes,) * len(examples),)
    return opgraft.compile(
        Lambda(function), examples, "onnxruntime", dynamic_shapes=shapes, **options
    )


def test_arithmetic_on_a_size_is_that_of_python():
    def function(x):
        n = x.shape[0]
        numbers = -(-n // 4), n // -4, (3 - n) // 2, n // 2.5, n / 2 % 2, math.sqrt(n), round(n / 2)
        index = torch.arange(n)
        return [x * each for each in numbers], torch.fft.fftshift(index), (index * 7 - 9) % n

    fast = compiled(function, {0: Dim.DYNAMIC}, torch.ones(9), check=False)
    for x in map(torch.ones, range(2, 10)):
        torch.testing.assert_close(fast(x), function(x))


def test_an_automatic_axis_is_static_once_frozen_and_is_tried_beyond_a_branch():
    fast = compiled(lambda x: x / len(x), {0: Dim.AUTO}, torch.ones(3))
    with pytest.raises(opgraft.Error, match="Got: 5 Expected: 3"):
        fast(torch.ones(5))
    with pytest.raises(opgraft.Error, match="the export is wrong"):
        compiled(distant_branch, {3: Dim.AUTO}, X)


def test_a_call_outside_the_dynamic_shapes_is_not_silent():
    axes, x = {0: 2 * Dim("n", min=2, max=4)}, torch.ones(6)
    fast = compiled(lambda a, b: a.sum() / b.sum(), axes, x, x, check=False)
    for a, b, text in [(10, 10, "4 to 8"), (5, 5, r"2 \* n"), (4, 8, "4, since n is 2")]:
        with pytest.warns(UserWarning, match=f"is {b}, but dynamic_shapes says {text}"):
            fast(torch.ones(a), torch.ones(b))
    with pytest.raises(opgraft.Error, match="rewrites hold for those sizes only"):
        compiled(lambda a: a.cumprod(0), axes, x, check=False)(torch.ones(20))
