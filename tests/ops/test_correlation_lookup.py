"""correlation_lookup: its kernel, its standard form, and how graft finds it."""

import math
import random

import pytest
import torch
from fusion_checks import exported, graft_and_compare, run_lowered
from sampling_models import raft_lookup
from support import assert_matches_oracle
from torchvision.models.optical_flow import raft

import opgraft
from opgraft import ops
from opgraft.pytorch.hosted import HostedOp


def problem(choice, dtype=torch.float32, device="cpu"):
    outer = [choice([1, 2, 7]) for _ in range(3)]
    positions = 30 * torch.rand(*outer, 2, device=device) - 8
    shapes = [(choice([1, 2, 9]), choice([1, 3, 17])) for _ in range(choice([1, 2, 4]))]
    volumes = [torch.randn(math.prod(outer), 1, *x, dtype=dtype, device=device) for x in shapes]
    attributes = {"radius": choice([0, 1, 4, 9, 10]), "align_corners": choice([False, True])}
    return positions.to(choice([dtype, torch.float32])), volumes, attributes


def test_random_problems(launch, dtype):
    choice = random.Random(0).choice
    for _ in range(40):
        positions, volumes, attributes = problem(choice, dtype, launch.device)
        y = launch(ops.correlation_lookup, positions, volumes, **attributes)
        assert_matches_oracle(ops.correlation_lookup, y, positions, volumes, **attributes)


def test_it_equals_torchvisions_lookup(device):
    block, features = raft.CorrBlock(num_levels=3, radius=3), torch.randn(2, 2, 4, 9, 13)
    block.build_pyramid(*features.to(device))
    positions = 20 * torch.rand(2, 2, 9, 13, device=device) - 4
    found = ops.correlation_lookup(positions.permute(0, 2, 3, 1), block.corr_pyramid, 3)
    torch.testing.assert_close(found, block.index_pyramid(positions), rtol=0, atol=2e-5)


@pytest.mark.parametrize("far", [math.nan, math.inf, -math.inf, 3e38, -3e9, 7, -4])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_window_outside_its_plane_gives_zeros(device, far, axis):
    positions = torch.ones(1, 1, 1, 2, device=device)
    positions[..., axis] = far
    assert not ops.correlation_lookup(positions, [positions.new_ones(1, 1, 4, 4)], 3).any()
    inputs, attributes = [positions.cpu(), torch.ones(1, 1, 4, 4)], {"radius": 3}
    assert not run_lowered(ops.correlation_lookup, inputs, attributes).any()


def test_the_standard_form():
    choice = random.Random(1).choice
    for _ in range(20):
        positions, volumes, attributes = problem(choice)
        found = run_lowered(ops.correlation_lookup, [positions, *volumes], attributes)
        expected = ops.correlation_lookup(positions, volumes, **attributes)
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)


@pytest.mark.gpu
def test_through_the_plugin_interface(dtype):
    positions = 9 * torch.rand(2, 5, 7, 2, device="cuda")
    volumes = [torch.randn(70, 1, n, n + 1, dtype=dtype, device="cuda") for n in (8, 4, 2)]
    found = HostedOp(ops.correlation_lookup, [[positions, volumes]])(positions, volumes)
    assert torch.equal(found, ops.correlation_lookup(positions, volumes))


def test_the_error_for_mixed_types_names_the_first_volume():
    volumes = [torch.zeros(1, 1, 2, 2, dtype=dtype) for dtype in (torch.float16, torch.float32)]
    with pytest.raises(opgraft.Error, match=r"must be float16 when volumes\[0\] is float16"):
        ops.correlation_lookup(torch.zeros(1, 1, 1, 2), volumes)


@pytest.mark.parametrize(
    ("positions", "volumes", "radius", "message"),
    [
        ((1, 2, 3, 3), [(6, 1, 4, 4)], 1, "positions must be"),
        ((1, 2, 3, 2), [(6, 1, 4, 4), (5, 1, 2, 2)], 1, "each volume must be"),
        ((1, 2, 3, 2), [(6, 2, 4, 4)], 1, "each volume must be"),
        ((1, 2, 3, 2), [(6, 1, 0, 4)], 1, "extents of 1 to"),
        ((1, 2, 3, 2), [(6, 1, 4, 4)] * 9, 1, "at most 8 volumes"),
        ((1, 2, 3, 2), [(6, 1, 4, 4)], -1, "radius must be"),
    ],
)
def test_refusals(positions, volumes, radius, message):
    with pytest.raises(opgraft.Error, match=message):
        ops.correlation_lookup(torch.zeros(positions), list(map(torch.zeros, volumes)), radius)


def raft_inputs(images=2, height=10, width=14):
    return torch.randn(images, 3, height, width), 4 + 5 * torch.randn(images, 2, height, width)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_graft_finds_rafts_lookup(dynamic, dynamo):
    calls = [raft_inputs(), *[raft_inputs(3, 7, 9)] * dynamic]
    stock = exported(raft_lookup, calls[0], dynamic, dynamo)
    grafted = graft_and_compare(stock, raft_lookup, *calls)
    assert [node.op_type for node in grafted.nodes if node.domain] == ["correlation_lookup"]


def written_out(positions, *volumes, shrink=2, order=(0, 1), axes=(0, 3, 1, 2), shift=0, **options):
    steps = torch.arange(-1.0, 2)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
    centres, parts = positions.reshape(-1, 1, 1, 2), []
    for volume in volumes:
        found = raft.grid_sample(volume, centres + window, **{"align_corners": True} | options)
        parts.append(found.view(*positions.shape[:3], -1))
        centres = (centres + shift) / shrink
    return torch.cat([parts[index] for index in order], -1).permute(axes)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"shrink": 4},
        {"shift": 1},
        {"order": (1, 0)},
        {"axes": (0, 3, 2, 1)},
        {"mode": "bicubic"},
        {"align_corners": False},
    ],
    ids=str,
)
def test_only_the_exact_pattern_is_taken(change):
    def function(*inputs):
        return written_out(*inputs, **change)

    args = 8 * torch.rand(2, 3, 3, 2), torch.randn(18, 1, 8, 10), torch.randn(18, 1, 4, 5)
    grafted = graft_and_compare(exported(function, args), function, args)
    assert ("correlation_lookup" in grafted.op_types) == (not change)


def test_a_level_may_shrink_to_one_pixel():
    """Each level is one `flow_warp`, whose points then all sample that pixel."""

    def function(positions, *volumes):
        centres = positions.reshape(-1, 1, 1, 2)
        windows = (
            ops.flow_warp(volume, centres, flow_scale=0.5**level, radius=1).view(2, 3, 3, 9)
            for level, volume in enumerate(volumes)
        )
        return torch.cat(list(windows), -1).permute(0, 3, 1, 2)

    args = 8 * torch.rand(2, 3, 3, 2), torch.randn(18, 1, 2, 10), torch.randn(18, 1, 1, 5)
    grafted = graft_and_compare(exported(function, args), function, args)
    assert "correlation_lookup" in grafted.op_types


@pytest.mark.slow
def test_the_first_update_is_taken_although_its_positions_are_constant():
    def first_update(features):
        images, _, height, width = features.shape
        return raft_lookup(features, raft.make_coords_grid(images, height, width))

    args = (torch.randn(17, 3, 16, 16),)  # With fewer pixels, the exporter folds the grids.
    grafted = graft_and_compare(exported(first_update, args, dynamo=True), first_update, args)
    assert [node.op_type for node in grafted.nodes if node.domain] == ["correlation_lookup"]
