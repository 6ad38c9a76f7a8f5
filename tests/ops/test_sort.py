"""sort, topk and unique, against PyTorch on the CPU."""

import math
import random

import pytest
import torch
from support import HAS_OLD_RUNTIME, Lambda, assert_standard_form_agrees, unaligned

import opgraft
from opgraft import ops

TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
# Rows that share a block, that fill one, that have one of their own, and that are split among many,
# with one tile or several in each part.
SHAPES = [(1,), (2,), (900, 7), (300, 33), (9, 300), (5, 1025), (4096,), (4097,), (3, 20_001)]
ON_GPU = [
    (20_000, 64),
    (300, 700),
    (150, 3000),
    (140, 9001),
    (20, 70_000),
    (300_007,),
    (1_200_001,),
]


def drawn(shape, dtype, kind):
    """Values of the whole type, a few distinct ones, ones in a narrow range, or just one."""
    if kind == "equal":
        return torch.full(shape, 3).to(dtype)
    if kind == "narrow":
        return torch.randint(-300, 70_000 if dtype.itemsize > 2 else 300, shape).to(dtype)
    if kind == "all bits":
        count = math.prod(shape) * dtype.itemsize
        return torch.randint(256, (count,), dtype=torch.uint8).view(dtype).view(shape)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    special = [-0.0, math.nan, -math.nan, math.inf, -math.inf] if dtype.is_floating_point else []
    choices = torch.tensor([0, 1, -1, limits.min, limits.max, *special], dtype=dtype)
    return choices[torch.randint(len(choices), shape)]


def cases(device, dtype):
    draw = random.Random(str(dtype))
    kinds = ["all bits", "ties", "narrow", "equal"]
    for shape in SHAPES + ON_GPU * (device == "cuda"):
        for kind in kinds if math.prod(shape) < 5000 else ["all bits", draw.choice(kinds[1:])]:
            yield drawn(shape, dtype, kind), draw


def assert_same_bits(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(
        *(x.cpu().flatten().view(torch.uint8) for x in (found, expected.contiguous()))
    )


def assert_sorted(found, x, dim, descending, k):
    indices = x.argsort(dim=dim, descending=descending, stable=True).narrow(dim, 0, k)
    assert torch.equal(found.indices.cpu(), indices), (x.shape, dim, descending, k)
    as_integers = x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])
    assert_same_bits(found.values, as_integers.gather(dim, indices).view(x.dtype))


@each_type
def test_sort_is_stable_and_keeps_the_bits(device, dtype):
    for x, draw in cases(device, dtype):
        descending = draw.random() < 0.5
        found = ops.sort(unaligned(x.to(device)), descending=descending)
        assert_sorted(found, x, -1, descending, x.shape[-1])


@each_type
def test_topk_is_the_start_of_the_sort(device, dtype):
    for x, draw in cases(device, dtype):
        length = x.shape[-1]
        for k in {draw.choice([1, 5, 8, 100, 4096]), draw.choice([length // 3, length])}:
            largest, k = draw.random() < 0.5, min(k, length)
            assert_sorted(ops.topk(x.to(device), k, largest=largest), x, -1, largest, k)


@pytest.mark.parametrize("shape", [(6, 5, 9), (2, 5000, 3)])
def test_any_dim(launch, shape):
    x = drawn(shape, torch.float16, "narrow")
    for dim in range(-3, 3):
        assert_sorted(launch(ops.sort, x.to(launch.device), dim, True), x, dim, True, shape[dim])
        assert_sorted(launch(ops.topk, x.to(launch.device), 2, dim, False), x, dim, False, 2)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
def test_scalars_and_empty_tensors(device, shape):
    x = torch.randn(shape, device=device)
    torch.testing.assert_close(ops.sort(x), torch.sort(x))
    for k in (0, 1) if shape in [(), (0, 3)] else [0]:
        torch.testing.assert_close(ops.topk(x, k), torch.topk(x, k))
    torch.testing.assert_close(ops.unique(x, True, True, True), torch.unique(x, True, True, True))


@each_type
def test_unique(device, dtype):
    for x, _ in cases(device, dtype):
        x = x.masked_fill(x.isnan(), 7)
        found = ops.unique(x.to(device), return_inverse=True, return_counts=True)
        expected = torch.unique(x, return_inverse=True, return_counts=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(("shape", "dim"), [((40, 2), 0), ((3, 5000), -1), ((2, 300, 2), 1)])
def test_unique_slices(device, shape, dim):
    x = torch.randint(-2, 3, shape)
    found = ops.unique(x.to(device), True, True, True, dim)
    torch.testing.assert_close(found, torch.unique(x, True, True, True, dim), check_device=False)


def test_each_nan_is_distinct_and_zeros_are_one(device):
    x = torch.tensor([math.nan, -0.0, 2, 0.0, math.nan], device=device)
    values, inverse, counts, first, count = torch.ops.opgraft.unique(x)
    assert_same_bits(values, x.cpu()[[1, 2, 0, 4]])
    assert (inverse.tolist(), counts.tolist()) == ([2, 0, 1, 0, 3], [2, 1, 1, 1])
    assert (first.tolist(), count.item()) == ([1, 2, 0, 4], 4)


@pytest.mark.parametrize("length", [0, 1, 700, 30_000])
def test_padded_unique_has_its_count_on_the_device(launch, length):
    x = torch.randint(1, 500, (length,))
    *found, count = launch(ops.unique, x.to(launch.device), True, True, True, padded=True)
    values, inverse, counts = torch.unique(x, True, True, True)
    zeros = x.new_zeros(length - len(values))
    expected = [torch.cat([values, zeros]), inverse, torch.cat([counts, zeros])]
    torch.testing.assert_close(found, expected, check_device=False)
    assert (count.item(), count.device.type) == (len(values), launch.device)


@pytest.mark.gpu
def test_a_graph_follows_the_range_of_its_keys():
    """The number of radix passes depends on the data, and must not be fixed by the capture."""
    x = torch.zeros(50_000, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        whole, best = ops.sort(x), ops.topk(x, 5000)
    for bits in (62, 3, 20):
        x.copy_(torch.randint(2**bits, x.shape))
        graph.replay()
        assert_sorted(whole, x.cpu(), 0, False, len(x))
        assert_sorted(best, x.cpu(), 0, True, 5000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.sort(x, 2), "dim must be an axis of x"),
        (lambda x: ops.topk(x, 4), "k must be at most the extent of dim"),
        (lambda x: ops.topk(x, -1), "k"),
        (lambda x: ops.sort(x.double()), "x must be float32, float16, bfloat16, int32 or int64"),
        (lambda x: ops.unique(x[:, :0], dim=0), "rows that are not empty"),
        (lambda x: ops.sort(x.to("meta")[:1].expand(2**30, 3)), "at most 2,000,000,000"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(opgraft.Error, match=message):
        call(torch.zeros(2, 3))


def test_gradients_are_pytorchs():
    x, weights = torch.randn(3, 8, requires_grad=True), torch.randn(3, 4)
    for ours, theirs in [(ops.topk(x, 4), x.topk(4)), (ops.sort(x[:, :4]), x[:, :4].sort())]:
        grads = [torch.autograd.grad(y.values, x, weights) for y in (ours, theirs)]
        torch.testing.assert_close(*grads)


def test_torch_compile_traces_the_calls():
    def function(x):
        return ops.sort(x).values, ops.topk(x, 2).indices, *ops.unique(x, padded=True)

    x = torch.randn(3, 5)
    compiled = torch.compile(Lambda(function), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32], ids=str)
def test_the_standard_forms(dtype):
    empty = [] if HAS_OLD_RUNTIME else [(0, 3)]  # Its TopK crashes without rows.
    for shape in [(4, 9), (30, 2), *empty]:
        x = drawn(shape, dtype, "ties")
        for dim, flag in [(0, True), (-1, False)]:
            assert_standard_form_agrees(ops.sort, [x], dim=dim, descending=flag)
            assert_standard_form_agrees(ops.topk, [x, [shape[dim] // 2]], dim=dim, largest=flag)
            assert_standard_form_agrees(ops.unique, [x if flag else x.flatten()], padded=flag)
