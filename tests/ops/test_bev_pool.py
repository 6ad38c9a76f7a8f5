"""The bev_pool kernels against the float64 oracle."""

import random

import pytest
import torch
from support import Lambda, assert_matches_oracle, op_types, run_session, run_under_isa, unaligned

import opgraft
from opgraft import ops
from opgraft.bundled.bev_pool.cases import frustum_ranks
from opgraft.pytorch.hosted import HostedOp


def problem(shape, channels, cells, device="cpu", dtype=None):
    depth, features = torch.rand(shape), torch.randn(shape[0], *shape[2:], channels)
    ranks = (each.to(device) for each in frustum_ranks(shape, cells, 59, 0.2))
    return [depth.to(device, dtype), features.to(device, dtype), *ranks, [1, cells, cells]]


def check_random_problems(device, count):
    choice = random.Random(0).choice
    for _ in range(count):
        shape = [choice(x) for x in ([1, 6], [3, 20], [4, 9], [2, 17])]
        dtype = choice([torch.float32, torch.float16, torch.bfloat16])
        *tensors, grid = problem(
            shape, choice([1, 7, 8, 24, 64, 80, 264]), choice([1, 3, 40]), device, dtype
        )
        if choice([False, True]):
            tensors[2:] = (each.long() for each in tensors[2:])
        tensors = [choice([x, x, x, unaligned(x)]) for x in tensors]
        assert_matches_oracle(ops.bev_pool, ops.bev_pool(*tensors, grid), *tensors, grid)


def test_random_problems(device):
    check_random_problems(device, 100)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_problems, "cpu", 30)


def test_a_real_size(launch, dtype):
    inputs = problem((6, 59, 16, 44), 64, 128, launch.device, dtype)
    y = launch(ops.bev_pool, *inputs)
    assert_matches_oracle(ops.bev_pool, y, *inputs)
    assert torch.equal(y, ops.bev_pool(*inputs))


@pytest.mark.parametrize("longest", [3, 40_000])
def test_intervals_in_any_order_and_with_padding(launch, longest):
    """Enough for several tables in a CUDA block, or for one interval that all its groups share."""
    lengths = torch.randint(1, 4, (300_000,))
    lengths[1234] = longest
    points, cells = int(lengths.sum()), torch.randperm(400_000)[: len(lengths)]
    ranks = [*torch.randint(50, (2, points)), cells.repeat_interleave(lengths)]
    intervals = torch.stack([lengths.cumsum(0) - lengths, lengths])
    values = [torch.randint(-3, 4, shape).float() for shape in [(50,), (50, 8)]]
    terms = values[0][ranks[0], None] * values[1][ranks[1]]
    expected = torch.zeros(400_000, 8).index_add(0, ranks[2], terms)

    padded = [torch.nn.functional.pad(each, (0, 5000)) for each in (*ranks, intervals)]
    shuffled = padded[3][:, torch.randperm(padded[3].shape[1])]
    for indices in ([*ranks, *intervals], [*padded[:3], *padded[3]], [*padded[:3], *shuffled]):
        y = launch(ops.bev_pool, *(x.to(launch.device) for x in (*values, *indices)), [400_000])
        assert torch.equal(y.cpu(), expected)


def pool_three(launch, channels, **changes):
    indices = {
        "at": [0, 1, 2],
        "rows": [0, 0, 0],
        "cells": [0, 0, 2],
        "starts": [0, 2],
        "lengths": [2, 1],
    }
    tensors = [
        torch.tensor([1.0, 2, 3]),
        torch.ones(1, channels),
        *map(torch.tensor, (indices | changes).values()),
    ]
    return launch(ops.bev_pool, *(x.to(launch.device) for x in tensors), [4])[:, -1].tolist()


@pytest.mark.parametrize("channels", [1, 8])
def test_empty_cells_are_zero_and_wild_indices_are_left_out(launch, channels):
    assert pool_three(launch, channels) == [3, 0, 3, 0]
    assert pool_three(launch, channels, at=[-1, 1, 3]) == [2, 0, 0, 0]
    assert pool_three(launch, channels, rows=[0, 2**32, -5]) == [1, 0, 0, 0]
    assert pool_three(launch, channels, cells=[4, 4, -1]) == [0, 0, 0, 0]
    assert pool_three(launch, channels, starts=[-1, 2], lengths=[2, 2**62]) == [0, 0, 3, 0]
    assert pool_three(launch, channels, starts=[0, 3], lengths=[-2, 1]) == [0, 0, 0, 0]


def test_no_points(device):
    depth, features, *ranks, grid = problem((1, 3, 4, 2), 8, 3, device)
    assert not ops.bev_pool(depth, features, *(x[:0] for x in ranks), grid).any()


def test_refusals():
    for index, message in [
        (3, "three ranks must be equally long"),
        (6, "interval_lengths must be"),
    ]:
        inputs = problem((1, 3, 4, 2), 8, 3)
        inputs[index] = inputs[index][1:]
        with pytest.raises(opgraft.Error, match=message):
            ops.bev_pool(*inputs)


def test_opcheck(device):
    depth, features, *rest = problem((1, 3, 4, 2), 8, 3, device)
    torch.library.opcheck(
        torch.ops.opgraft.bev_pool.default, (depth.requires_grad_(), features, *rest)
    )


@pytest.mark.parametrize("dynamo", [False, True])
def test_export_and_the_standard_form(cli, tmp_path, dynamo):
    *tensors, grid = problem((6, 20, 4, 9), 8, 10)
    model = Lambda(lambda *x: ops.bev_pool(*x, grid))
    torch.onnx.export(model, tuple(tensors), path := tmp_path / "m.onnx", dynamo=dynamo)
    assert op_types(path).count("bev_pool") == 1
    cli("lower", path, "-o", lowered := tmp_path / "lowered.onnx")
    for file in (path, lowered):
        assert_matches_oracle(
            ops.bev_pool, run_session(opgraft.session(file), *tensors), *tensors, grid
        )


@pytest.mark.gpu
def test_through_the_plugin_interface(dtype):
    calls = [
        problem(shape, 64, cells, "cuda", dtype)
        for shape, cells in [((6, 20, 9, 17), 40), ((1, 3, 4, 2), 3)]
    ]
    plugin = HostedOp(ops.bev_pool, calls)
    for inputs in calls:
        assert_matches_oracle(ops.bev_pool, plugin(*inputs), *inputs)
