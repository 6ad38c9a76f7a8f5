"""scatter_reduce against PyTorch in float64, and segment_csr against a loop over its segments."""

import math
import random

import pytest
import torch
from support import Lambda, Launcher, assert_standard_form_agrees, unaligned

import opgraft
from opgraft import ops
from opgraft.base.accuracy import BOUNDS, relative_error

TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


def drawn(shape, dtype, reduce="sum"):
    if reduce == "prod":  # Exact in any order, and mostly of a size that cannot overflow.
        signs = torch.randint(2, shape) * 2 - 1
        return (signs * torch.where(torch.rand(shape) < 20 / (signs.numel() + 60), 2, 1)).to(dtype)
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 1000)).to(dtype)


def widened(x):
    return x.double() if x.is_floating_point() else x


def assert_right(found, expected, dtype, what=None):
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    if not dtype.is_floating_point:
        assert torch.equal(found.cpu(), expected), what
        return
    bound = BOUNDS[str(dtype).removeprefix("torch.")]
    assert relative_error(found.cpu().double().numpy(), expected.numpy()) <= bound, what


def check_scatter(launch, x, dim, index, src, reduce, include_self):
    """An axis of `index` with the extent 1 is expanded to that of `src`, on each device."""
    whole = index.long().expand_as(src).contiguous()
    expected = widened(x).scatter_reduce(
        dim, whole, widened(src), reduce, include_self=include_self
    )
    x, index, src = (each.to(launch.device) for each in (x, index, src))
    found = launch(
        ops.scatter_reduce, x, dim, index.expand_as(src), src, reduce, include_self=include_self
    )
    assert_right(found, expected, x.dtype, (x.shape, dim, index.shape, reduce, include_self))


@each_type
def test_random_scatters(launch, dtype):
    draw = random.Random(0)
    for number in range(60):
        shape = [draw.choice([1, 2, 3, 7, 16]) for _ in range(draw.randint(1, 4))]
        dim, reduce = draw.randrange(-len(shape), len(shape)), REDUCTIONS[number % 5]
        source = [draw.choice([n, n, draw.randint(0, n)]) for n in shape]
        source[dim] = draw.choice([0, 1, 5, 40])
        index = torch.randint(shape[dim], [draw.choice([n, n, 1]) for n in source])
        index = index.to(draw.choice([torch.int32, torch.int64]))
        x, src = drawn(shape, dtype, reduce), drawn(source, dtype, reduce)
        check_scatter(launch, x, dim, index, src, reduce, draw.random() < 0.5)


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize(
    ("shape", "index_shape", "cells"),
    [
        ((1, 80_001, 64), (1, 80_001, 1), 20_000),  # Rows, which are sorted.
        ((1, 160_001, 64), (1, 160_001, 1), 262_144),
        ((1, 300_000, 17), (1, 300_000, 1), 3),
        ((3, 24_000, 72), (3, 24_000, 1), 900),
        ((3, 24_000, 72), (1, 24_000, 1), 9000),
        ((2, 100_000, 3), (2, 100_000, 3), 700),  # Atomics.
        ((64, 3000, 1), (1, 3000, 1), 40_000),
    ],
)
def test_large_scatters(dtype, shape, index_shape, cells):
    index = (torch.rand(index_shape) ** 4 * cells).long()  # The first cells get most of the rows.
    for number, reduce in enumerate(REDUCTIONS):
        x, src = drawn((shape[0], cells, shape[2]), dtype, reduce), drawn(shape, dtype, reduce)
        launch = Launcher("graph" if number % 2 else "cuda")
        check_scatter(launch, x, 1, index, src, reduce, (number + cells) % 2 == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("power", [1, 6])  # With 6, many lists overflow.
@pytest.mark.parametrize(
    ("shape", "index_batches", "cells"),
    [
        ((1, 100_001, 24), 1, 30_001),
        ((1, 300_000, 32), 1, 100_000),  # Any other reduction would sort these.
        ((1, 50_000, 8), 1, 260_000),
        ((1, 60_000, 36), 1, 15_000),  # Whole packs only in fp32.
        ((3, 9000, 64), 3, 5000),
        ((3, 9000, 64), 1, 40_000),
    ],
)
def test_sums_by_lists_of_rows(dtype, power, shape, index_batches, cells):
    index = (torch.rand(index_batches, shape[1], 1) ** power * cells).long()
    x, src = drawn((shape[0], cells, shape[2]), dtype), drawn(shape, dtype)
    for reduce, include_self in [("sum", True), ("sum", False), ("mean", True), ("mean", False)]:
        launch = Launcher("graph" if include_self else "cuda")
        check_scatter(launch, x, 1, index, src, reduce, include_self)


@pytest.mark.gpu
def test_lists_of_rows_skip_an_index_out_of_range():
    x, src = (torch.randint(99, (rows, 32), device="cuda").float() for rows in (50_000, 100_000))
    index = torch.randint(-9000, 59_000, (len(src),), device="cuda")
    is_valid = (index >= 0) & (index < len(x))
    found = ops.scatter_reduce(x, 0, index[:, None].expand_as(src), src, "sum")
    assert torch.equal(found, x.index_add(0, index[is_valid], src[is_valid]))


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("place", [torch.clone, unaligned], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("cells", [63, 100_003])  # Neither is a whole number of packs.
def test_a_sparse_scatter_keeps_the_other_cells(dtype, place, cells):
    x, src = (torch.randint(99, (n,), device="cuda").to(dtype) for n in (cells, cells // 30))
    index = torch.randperm(cells, device="cuda")[: len(src)]
    found = ops.scatter_reduce(place(x), 0, index, src, "sum")
    assert torch.equal(found, x.index_add(0, index, src))


@pytest.mark.gpu
def test_a_few_rows_into_a_huge_output():
    x, src = (torch.randint(99, (rows, 40), device="cuda").half() for rows in (900_000, 3))
    index = torch.tensor([899_999, 5, 899_999], device="cuda")
    found = ops.scatter_reduce(x, 0, index[:, None].expand_as(src), src, "sum")
    assert torch.equal(found, x.index_add(0, index, src))


@pytest.mark.parametrize("channels", [2, pytest.param(2**20, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("wraps", [False, True])
def test_an_index_out_of_range_is_skipped(device, channels, wraps):
    index = torch.tensor([-1, 3, 2**32, -(2**63), 2**63 - 1, 1, -4, 2**32 - 3, 1], device=device)
    src = torch.ones(len(index), channels, device=device)
    index = index[:, None].expand_as(src)
    y = ops.scatter_reduce(src[:3] * 0, 0, index, src, "sum", wrap_negative=wraps)
    assert torch.equal(y, y.new_tensor([[0], [2], [wraps]]).expand_as(y))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("include_self", [False, True])
def test_nan_and_infinity_spread_as_in_pytorch(device, reduce, include_self):
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, -2])
    x, *terms = torch.cartesian_prod(special, special, special).T
    index, src = torch.arange(len(x)).repeat(2), torch.cat(terms)
    x = torch.cat([x, special])
    expected = x.scatter_reduce(0, index, src, reduce, include_self=include_self)
    found = ops.scatter_reduce(
        x.to(device), 0, index.to(device), src.to(device), reduce, include_self=include_self
    )
    torch.testing.assert_close(found.cpu(), expected, equal_nan=True)


def test_16_bit_sums_do_not_stall(device, dtype):
    src = torch.ones(8192, dtype=dtype, device=device)
    index = torch.zeros(8192, dtype=torch.int64, device=device)
    assert ops.scatter_reduce(src[:1] * 0, 0, index, src, "sum").item() == 8192
    assert ops.segment_csr(src, index.new_tensor([0, 8192])).item() == 8192


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [1, 64])
def test_each_run_gives_the_same_bits(channels):
    src = torch.randn(100_000, channels, device="cuda")
    index = torch.randint(500, (len(src), 1), device="cuda").expand_as(src)
    first, *others = (ops.scatter_reduce(src[:500], 0, index, src, "sum") for _ in range(5))
    assert all(torch.equal(first, each) for each in others)


def test_an_index_may_be_smaller_than_src_and_all_may_be_scalars(device):
    x, src = torch.randn(4, 5, device=device), torch.randn(3, 9, device=device)
    for args in [(x, 0, torch.tensor([[3], [1]]), src), (x[0, 0], 0, torch.tensor(0), src[0, 0])]:
        args = (*args[:2], args[2].to(device), args[3], "max")
        torch.testing.assert_close(ops.scatter_reduce(*args), torch.scatter_reduce(*args))


def segments_by_loop(src, indptr, reduce):
    if indptr.dim() > 1:
        return torch.stack([segments_by_loop(*x, reduce) for x in zip(src, indptr, strict=True)])
    y = src.new_zeros(max(len(indptr) - 1, 0), *src.shape[1:])
    bounds = indptr.clamp(0, len(src)).tolist()
    for number in range(len(y)):
        if len(rows := src[bounds[number] : bounds[number + 1]]):
            total = getattr(rows, {"min": "amin", "max": "amax"}.get(reduce, "sum"))(0)
            rounding = None if src.is_floating_point() else "trunc"
            y[number] = total.div(len(rows), rounding_mode=rounding) if reduce == "mean" else total
    return y


@each_type
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_random_segments(launch, dtype):
    draw = random.Random(0)
    lengths = [0, 1, 9, 200] + [5000, 40_000] * (launch.device == "cuda")
    for number in range(48):
        batch, rows = draw.choice([(), (), (2,), (2, 1)]), draw.choice(lengths)
        src = drawn((*batch, rows, *draw.choice([(), (3,), (8,), (2, 12), (136,)])), dtype)
        ends = torch.rand(*batch, draw.choice([0, 1, 2, 5, 60])) ** draw.choice([1, 8])
        indptr = (ends * (rows + 1)).to(draw.choice([torch.int32, torch.int64])).sort().values
        reduce = ["sum", "mean", "min", "max"][number % 4]
        given = unaligned(src.to(launch.device)) if number % 3 == 0 else src.to(launch.device)
        found = launch(ops.segment_csr, given, indptr.to(launch.device), reduce=reduce)
        expected = segments_by_loop(widened(src), indptr, reduce)
        assert_right(found, expected, dtype, (src.shape, indptr, reduce))


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("channels", [1, 2, 5, 24, 67, 264])
@pytest.mark.parametrize("segments", [200, 2800])  # Fewer and more than the rows.
def test_short_segments_around_a_long_one(dtype, channels, segments):
    src = drawn((2700, channels), dtype)
    indptr = torch.randint(601, (segments + 1,)).sort().values
    indptr[segments // 3 :] += 2100
    for reduce in ("sum", "mean", "min", "max"):
        found = ops.segment_csr(src.cuda(), indptr.cuda(), reduce=reduce)
        assert_right(found, segments_by_loop(widened(src), indptr, reduce), dtype, reduce)


def test_a_bad_indptr_is_clamped(device):
    src = drawn((9000, 4), torch.int32)
    indptr = torch.tensor([-5, 2**40, 7000, 10, 8000, 0, 0, 0, 0, 0, -(2**63), 2**63 - 1, 3, 3])
    found = ops.segment_csr(src.to(device), indptr.to(device))
    assert torch.equal(found.cpu(), segments_by_loop(src, indptr, "sum"))


def test_segments_follow_torch_scatter(device):
    src = torch.tensor([[1, math.nan, 3, 4], [5, 6, 7, math.nan]], device=device)
    indptr, out = torch.tensor([[0, 2, 2, 4]], device=device), src.new_empty(2, 3)
    assert ops.segment_csr(src, indptr, out, "max") is out
    assert out.tolist() == [[1, 0, 4], [6, 0, 7]]
    assert ops.segment_csr(src, indptr, reduce="add").nan_to_num(-1).tolist()[0] == [-1, 0, 7]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: ops.scatter_reduce(x, 2, i, x, "sum"), "dim must be an axis of x"),
        (lambda x, i: ops.scatter_reduce(x, 0, i, x, "add"), "amax"),
        (lambda x, i: ops.scatter_reduce(x, 0, i, x[:1], "sum"), "no larger than src"),
        (lambda x, i: ops.scatter_reduce(x, 0, i[0], x, "sum"), "index must have src's rank"),
        (lambda x, i: ops.scatter_reduce(x[:, :2], 0, i, x, "sum"), "src must fit into x"),
        (lambda x, i: ops.scatter_reduce(x, 0, i, x.half(), "sum"), "src must be float32"),
        (lambda x, i: ops.segment_csr(x[0], i), "at most as many as src"),
        (lambda x, i: ops.segment_csr(x, i[0], "mean"), "out must be a tensor"),
        (lambda x, i: ops.segment_csr(x, i[0, :2], x), r"out must be torch.float32 \[1, 3\]"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(opgraft.Error, match=message):
        call(torch.zeros(2, 3), torch.zeros(2, 3, dtype=torch.int64))


def test_gradients_are_pytorchs():
    x, src = (torch.randn(n, 3, requires_grad=True) for n in (4, 9))
    index = torch.randint(4, (9, 1)).expand(9, 3)
    results = [f(x, 0, index, src, "mean") for f in (ops.scatter_reduce, torch.scatter_reduce)]
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, src), x) for y in results))


def test_torch_compile_traces_the_calls():
    def function(x, index):
        y = ops.scatter_reduce(x, 0, index[:, None].expand_as(x), x, "amin", include_self=False)
        return ops.segment_csr(y, index, reduce="mean")

    args = (torch.randn(4, 3), torch.tensor([0, 1, 1, 3]))
    compiled = torch.compile(Lambda(function), backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*args), function(*args))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=str)
def test_the_standard_forms(dtype):
    x, src = drawn((2, 6, 3), dtype), drawn((2, 7, 3), dtype)
    if dtype.is_floating_point:
        x[0, 0, 0], src[0, :3, 1], src[1, 2:4, 2] = math.nan, math.nan, -math.inf
    index = torch.randint(-2, 8, (2, 7, 1))
    for reduce in REDUCTIONS:
        for flag in (False, True):
            options = {"dim": -2, "reduce": reduce, "include_self": flag, "wrap_negative": flag}
            assert_standard_form_agrees(ops.scatter_reduce, [x, index, src], **options)
    indptr = torch.tensor([[-1, 2, 2, 5], [1, 4, 7, 9]])
    for reduce in ("sum", "mean", "min", "max"):
        assert_standard_form_agrees(ops.segment_csr, [src, indptr], reduce=reduce)
    assert_standard_form_agrees(ops.segment_csr, [src[0, :0], indptr[0]])
