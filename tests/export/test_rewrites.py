"""The rewrites equal PyTorch: as functions on edge cases, and as exports at several sizes.

PYTEST_DONT_REWRITE, since a model here has an assert of its own.
"""

import itertools
import math

import onnx
import pytest
import torch
from support import HAS_OLD_RUNTIME, Lambda, plain_session, run_session
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree

import opgraft
from opgraft.pytorch.outputs import as_real
from opgraft.pytorch.rewrites import rewrite_of, rewrite_of_node
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.package import find_builder

aten, nan, inf = torch.ops.aten, math.nan, math.inf


def awkward(*shape):
    """Many ties, with some zeros, infinities and NaN."""
    pool = torch.tensor([*[-2.0, -1, 0.5, 1, 3] * 4, 0, -0.0, inf, -inf, nan])
    return pool[torch.randint(len(pool), shape)]


def spectrum(*shape):
    return torch.randn(shape, dtype=torch.complex64)


def calls():
    for x in (
        awkward(9, 7, 5),
        awkward(0, 3, 2),
        awkward(2, 1, 2),
        torch.randint(-3, 4, (3, 9, 2)),
    ):
        for operator, dim in itertools.product((aten.cumprod, aten.cummax, aten.cummin), (0, -2)):
            yield operator.default, x, dim
    for aligned in (False, True):
        yield aten.affine_grid_generator.default, torch.randn(2, 2, 3), [2, 1, 1, 5], aligned
        yield aten.affine_grid_generator.default, torch.randn(2, 3, 4), [2, 1, 3, 4, 1], aligned
    yield aten.cumprod.default, torch.tensor([1, 0, 1e30, 1e30, 1e30, 1e30, 2, inf, 1]), 0
    yield aten.cumprod.default, torch.tensor(3, dtype=torch.int32), 0
    for p, width in itertools.product((0, 0.5, 1, 2, 3, inf), (0, 3)):
        yield aten._cdist_forward.default, awkward(2, 1, 4, width), awkward(3, 5, width), p, None
    for length, right in itertools.product((0, 1, 4, 7), (False, True)):
        rows, values = awkward(3, length), awkward(3, 40)
        yield aten.searchsorted.Tensor, rows.sort().values, values, {"right": right}
        yield aten.searchsorted.Tensor, rows, values, {"sorter": rows.argsort(), "right": right}
        yield aten.bucketize.Tensor, values, rows[0], {"right": right, "out_int32": True}
    for make, include_self in itertools.product(
        (awkward, lambda *shape: torch.randint(-9, 9, shape)), (False, True)
    ):
        scatter = make(5, 3), 0, torch.randint(4, (6, 2)), make(7, 3)
        yield aten.scatter_reduce.two, *scatter, "mean", {"include_self": include_self}
    yield aten.searchsorted.Scalar, torch.arange(5), 2.5, {"side": "right"}
    yield aten.bucketize.Tensor, torch.tensor([1.5, 2]), torch.arange(5)
    for n in (0, 1, 2, 3, 8):
        shuffled = (torch.eye(n) * 4 + torch.rand(2, n, n)).flip(-1)
        yield aten.linalg_inv_ex.default, shuffled
        yield aten.linalg_det.default, shuffled
        yield aten.linalg_solve.default, shuffled, torch.randn(2, n)
        yield aten.linalg_solve.default, shuffled, torch.randn(5, 1, 4, n), {"left": False}
    yield aten.linalg_det.default, torch.tensor([[0.0, 1, 2], [0, 3, 4], [0, 5, 7]])
    for x, offset in itertools.product((awkward(4, 2, 3), awkward(4, 2, 3) > 0), (0, 1, -2, 5)):
        new = x.flip(1).diagonal(offset, 2, 0)
        yield aten.diagonal_scatter.default, x, new, offset, 2, 0
    for operator in (aten.fmax, aten.fmin, aten.hypot):
        yield operator.default, awkward(50, 1) * 1e30, awkward(50) * 1e30
    yield aten.fmax.default, torch.arange(3), torch.tensor(1, dtype=torch.int32)
    yield aten.amax.default, torch.rand(2, 3), [], True
    yield aten.amin.default, torch.rand(())
    yield aten.amax.default, awkward(9, 9).half()
    yield aten.atan2.default, awkward(99, 1), awkward(99)
    yield aten.max_pool2d_with_indices.default, torch.randint(2**40, (1, 4, 4)), [2, 2]
    yield aten.aminmax.default, torch.rand(2, 3), {"dim": 1}
    yield aten.masked_select.default, awkward(3, 1), torch.rand(4) > 0.3
    yield aten.linalg_inv.default, torch.eye(3).flip(0).expand(0, 3, 3)
    for settings in itertools.product(([3, 2], [1, 1]), ([1, 1], [2, 3]), ([0, 0], [1, 2])):
        for stride in ([1, 1], [2, 3]):
            columns = functional.unfold(torch.zeros(2, 3, 8, 7), *settings, stride)
            yield aten.col2im.default, awkward(*columns.shape), [8, 7], *settings, stride
    for x in (awkward(2, 3, 9, 8), awkward(0, 3, 9, 8), torch.full((1, 9, 8), -inf)):
        for size in ([3, 4], [4, 5], [1, 11]):
            yield aten.adaptive_max_pool2d.default, x, size
        for settings in itertools.product(([], [3, 1]), ([0], [1]), ([1], [2]), (False, True)):
            yield aten.max_pool2d_with_indices.default, x, [3, 2], *settings
        yield aten.max_unpool2d.default, *aten.max_pool2d_with_indices(x, [3], [2]), [9, 8]
    yield aten.adaptive_max_pool1d.default, awkward(2, 3, 7), [3]
    yield aten.adaptive_max_pool3d.default, awkward(1, 2, 5, 4, 7), [2, 3, 3]
    yield aten.max_pool3d_with_indices.default, awkward(1, 2, 5, 4, 7), [2, 3, 3]
    for (n, dim), mode in zip(
        [(1, [2]), (6, [0, 2]), (7, [2]), (1030, [1, 2])], [0, 1, 2, 1], strict=True
    ):
        yield aten._fft_r2c.default, torch.randn(2, 3, n), dim, mode, n != 7
        yield aten._fft_c2c.default, spectrum(2, 3, n), dim, mode, n % 2 == 0
        yield aten._fft_c2r.default, spectrum(2, 3, n // 2 + 1), dim, mode, n
    yield aten.stft.default, torch.randn(2, 50), 16, 5, 11, torch.rand(11), True, None, True
    yield aten.stft.default, spectrum(50), 15, None, None, torch.rand(15)
    yield aten.stft.default, torch.randn(50), 16, 3, 9, torch.rand(9), False, False, False, True
    yield aten.istft.default, spectrum(2, 9, 6), 16, 5, 11, torch.rand(11) + 1, True, True
    yield aten.istft.default, spectrum(15, 6), 15, None, None, torch.ones(15), False, {"length": 40}
    z, x = spectrum(3, 4), torch.randn(4)
    yield aten.div.Tensor, z * 1e25, torch.tensor([0, 1e30j, 1 + 2j, -3])
    yield aten.div.Tensor, x, z
    yield aten.mul.Tensor, z, 2 - 1j
    yield aten.sub.Tensor, x, z, {"alpha": 2j}
    yield aten.where.self, x > 0, z, x
    yield aten.where.ScalarOther, x > 0, z, 0.0
    yield aten.where.Scalar, x > 0, 2j, 1
    yield aten.masked_fill.Scalar, z, x > 0, 1 - 2j
    yield aten.full.default, [2, 3], 1 - 2j
    yield aten.ones_like.default, z


def test_each_rewrite_equals_its_operator_on_edge_cases():
    for operator, *args in calls():
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        torch.testing.assert_close(
            rewrite_of(operator).function(*args, **kwargs),
            operator(*args, **kwargs),
            rtol=1e-4,
            atol=1e-4,
            equal_nan=True,
            msg=lambda text, call=(operator, args, kwargs): f"{call}: {text}",
        )


def test_phases_halves_nan_and_a_short_index_survive_the_export(tmp_path):
    def function(x):
        index = torch.tensor([[0, 1, 0]])
        return (
            torch.fft.rfft(x).angle(),
            x.half().amax(),
            x.log().amin(),
            x.scatter_reduce(0, index, x + 1, "amax"),
        )

    x = torch.rand(2, 8) - torch.tensor([2.0, 1] * 4)
    x[0, 1] = 0.5
    opgraft.export(Lambda(function), x, path := tmp_path / "m.onnx")
    torch.testing.assert_close(
        run_session(plain_session(path), x), function(x), rtol=1e-4, atol=1e-4, equal_nan=True
    )


def test_a_singular_matrix_gives_no_finite_inverse():
    inverse, info = rewrite_of(aten.linalg_inv_ex.default).function(torch.ones(2, 2))
    assert info == 2
    assert not inverse.isfinite().any()


def test_a_node_leads_to_the_rewrite_that_avoids_it():
    assert rewrite_of_node("Col2Im") is rewrite_of(aten.col2im.default)
    assert rewrite_of_node("Conv") is None


def selections(x):
    """`x` is [batch, 2, height, width], with awkward values."""
    pooled, indices = functional.max_pool2d(x, 2, return_indices=True)
    blocks = x.flatten(2).repeat(1, 2, 1)
    return {
        "cumprod": x.cumprod(-1),
        "cummax": tuple(x.cummax(2)),
        "searchsorted": torch.searchsorted(x, x.flip(-1), right=True),
        "cdist": [torch.cdist(x[:, 0], x[:, 1], p) for p in (1, inf)],
        "adaptive_max_pool2d": functional.adaptive_max_pool2d(x, (2, 3), return_indices=True),
        "max_unpool2d": functional.max_unpool2d(pooled, indices, 2, output_size=x.shape),
        "fmax": torch.fmax(x, x.flip(-1)),
        "hypot": torch.hypot(x, x.flip(-1)),
        "col2im": functional.fold(blocks, (x.shape[2] + 1, x.shape[3] + 1), 2),
    }


def transforms(x):
    """The same shapes, with ordinary values."""
    matrices = x[:, :, :3, :3] + 4 * torch.eye(3).flip(0)
    assert (matrices.abs() < 100).all()
    spectra = torch.fft.rfft2(x, norm="ortho")
    low = torch.zeros(spectra.shape, dtype=torch.complex64)
    low[:, :, :2] = torch.einsum("bchw,bdhw->bchw", spectra[:, :, :2], spectra[:, :, -2:].conj())
    window = torch.tensor([0.5, 1, 0.25])
    return {
        "linalg_inv": torch.linalg.inv(matrices),
        "fft_irfft2": torch.fft.irfft2(low * x[..., :1] / (spectra + 9), s=x.shape[2:]),
        "where": torch.where(x[..., :1] > 0, spectra, x[..., :1].long() + 2),
        "masked_fill": torch.where(x[..., :1] > 0.5, spectra, 0.0).masked_fill(
            x[..., 1:2] > 0.5, 1j
        ),
        "argmax": x.argmax(),
        "amax": x.amax(),
        "aminmax": tuple(x.aminmax()),
        "diagonal_scatter": matrices.diagonal_scatter(x[:, :, 0, :2], 1, 2, 3),
        "stft": torch.stft(x[:, 0].flatten(1), 4, 2, 3, window, return_complex=True),
    }


@pytest.mark.slow
@pytest.mark.parametrize(("function", "make"), [(selections, awkward), (transforms, torch.rand)])
def test_an_export_equals_pytorch_and_tensorrt_builds_it(function, make, tmp_path):
    shapes = [(2, 2, 6, 7), (1, 2, 4, 4), (3, 2, 16, 13)]
    axes = {0: Dim("n", max=3), 2: Dim("h", min=4, max=16), 3: Dim("w", min=4, max=16)}
    x, path = make(*shapes[0]), tmp_path / "m.onnx"
    removals = opgraft.export(
        Lambda(function), x, path, ((axes,),), check_sizes=False, input_names=["x"]
    )
    assert {f"aten::{name}" for name in function(x)} <= {each.source for each in removals}
    assert {each.means for each in removals} == {"rewrite"}
    assert {node.domain for node in onnx.load(path).graph.node} == {""}

    session = plain_session(path)
    takes_empty = function is selections and not HAS_OLD_RUNTIME  # It reduces those wrongly.
    for shape in shapes + [(0, 2, 5, 5)] * takes_empty:
        x = make(*shape)
        expected = tuple(map(as_real, pytree.tree_leaves(function(x))))
        torch.testing.assert_close(
            run_session(session, x), expected, rtol=1e-4, atol=1e-4, equal_nan=True
        )
    if find_builder():
        profile = {"x": (shapes[1], shapes[0], (3, 2, 16, 16))}
        assert build_engine(path, profile, BuildOptions(optimization_level=0)).plan
