"""The voxelize kernels against the reference, and both against a plain loop over the points."""

import math
import random

import numpy as np
import pytest
import torch
from support import Lambda, assert_matches_oracle, op_types, run_session, unaligned
from torch.export import Dim

import opgraft
from opgraft import ops
from opgraft.bundled.common.lidar import lidar_points
from opgraft.bundled.voxelize import reference
from opgraft.bundled.voxelize.cases import NUSCENES_RANGE, PILLARS, VOXELS
from opgraft.pytorch.hosted import HostedOp

GRID = {"voxel_size": [0.3, 0.5, 1.0], "coors_range": [-1.0, -1.5, -1.0, 1.1, 1.0, 1.0]}


def one_point_at_a_time(points, size, limits, max_points, max_voxels):
    """What mmcv's function returns."""
    size, (lower, upper) = np.float32(size), np.float32(limits).reshape(2, 3)
    cells = np.floor((points[:, :3].float().numpy() - lower) / size)
    is_inside = ((cells >= 0) & (cells < np.round((upper - lower) / size))).all(1)
    cells = torch.from_numpy(np.where(is_inside[:, None], cells[:, ::-1], -1)).int()
    if -1 in (max_points, max_voxels):
        return cells
    members = {}
    for index in is_inside.nonzero()[0]:
        members.setdefault(tuple(cells[index].tolist()), []).append(index)
    kept = [each[:max_points] for each in members.values()][:max_voxels]
    voxels = points.new_zeros(len(kept), max_points, points.shape[1])
    for voxel, indices in zip(voxels, kept, strict=True):
        voxel[: len(indices)] = points[indices]
    return voxels, cells[[each[0] for each in kept]], torch.tensor([*map(len, kept)]).int()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def check(points, point_count=None, launch=lambda function, *x, **y: function(*x, **y), **settings):
    settings = {**GRID, "mean": False, "truncate": False, **settings}
    found = launch(ops.voxelize, points, point_count=point_count, padded=True, **settings)
    expected = reference.voxelize(points, point_count, **settings)
    assert_same(found[1:], expected[1:])
    if settings["mean"]:
        assert_matches_oracle(ops.voxelize, found, points, point_count, **settings)
    else:
        assert_same(found[0], expected[0])
    return found


@pytest.mark.parametrize("limits", [(3, 1000), (100, 7), (1, 1), (-1, 5), (5, -1)])
def test_the_results_are_mmcvs(device, dtype, limits):
    # Many of these lie on a boundary between cells.
    points = (torch.randint(-16, 16, (300, 4)) / 10).to(dtype)
    found = ops.voxelize(points.to(device), *GRID.values(), *limits, truncate=True)
    assert_same(found, one_point_at_a_time(points, *GRID.values(), *limits))


def test_random_problems(device):
    choice = random.Random(0).choice
    for _ in range(150 if device == "cuda" else 60):
        frames, capacity = (
            choice([(), (), (0,), (1,), (3,), (300,)]),
            choice([0, 1, 2, 33, 256, 700]),
        )
        capacity = min(capacity, 33) if frames == (300,) else capacity
        points = torch.randn(
            *frames, capacity, choice([3, 4, 5, 5, 9, 300 if capacity < 50 else 4])
        ) * choice([0.01, 0.2, 1])
        points = points.to(device, choice([torch.float32, torch.float16, torch.bfloat16]))
        counts = torch.randint(-2, capacity + 3, frames or (1,)).to(device, torch.int32)
        points, counts = choice([points, unaligned(points)]), choice([counts, None])
        check(
            points,
            counts,
            max_points=choice([1, 3, 10, 100]),
            max_voxels=choice([0, 1, 9, 71]),
            mean=choice([False, True]),
            truncate=choice([False, True]),
        )
        cells = ops.dynamic_voxelize(points, counts, **GRID)
        assert_same(cells, reference.dynamic_voxelize(points, counts, **GRID))


@pytest.mark.parametrize(("settings", "mean"), [(VOXELS, True), (PILLARS, False)])
def test_a_real_size_is_the_same_on_every_run_and_device(launch, settings, mean):
    points, settings = lidar_points(150_000), {**settings, "coors_range": NUSCENES_RANGE}
    found = check(points.to(launch.device), launch=launch, **settings, mean=mean)
    assert 10_000 < found[3] < settings["max_voxels"]
    assert_same(found, ops.voxelize(points, **settings, mean=mean, padded=True))


@pytest.mark.parametrize("max_points", [5, 3000])
def test_crowded_voxels_whose_points_are_far_apart(launch, max_points):
    """One voxel has nearly all points. The others' points span several of the CUDA bitmaps."""
    points = torch.zeros(300_000, 4)
    points[:, 3] = torch.arange(len(points))
    for x, size in {-0.9: 64, -0.6: 65, -0.3: 129, 0.3: 2000}.items():
        points[torch.randperm(len(points))[:size], 0] = x
    check(points.to(launch.device), launch=launch, max_points=max_points, max_voxels=5)


def test_memory_does_not_follow_the_grid(device):
    """This grid has 8e18 cells, and each point is alone in its own."""
    points = (torch.rand(5000, 3, device=device) * 1_999_999).floor()
    _, cells, num_points = ops.voxelize(points, [1, 1, 1], [0, 0, 0, 2e6, 2e6, 2e6], 2, 5000)
    assert_same(cells, points.flip(1).int())
    assert (num_points == 1).all()


def test_wild_coordinates_are_outside(launch):
    wild = [math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**31, 2.0**32, 1.5, -1.6]
    points = torch.zeros(3 * len(wild) + 1, 4)
    points[:-1, :3] = torch.block_diag(*[torch.tensor(wild)[:, None]] * 3)
    points[-1, 3] = math.nan  # This is no coordinate, so the point stays.
    found = check(points.to(launch.device), launch=launch, max_points=2, max_voxels=2)
    assert found[1].tolist() == [[0, 1, 3, 3], [-1] * 4]
    assert found[2].tolist() == [1, 0]
    assert found[0][0, 0, 3].isnan()


def test_an_overflow_is_reported(device):
    points = torch.zeros(2, 5, 3, device=device)
    points[1, :, 1] = torch.arange(5) * 0.5 - 1.25

    def counts(max_voxels, **options):
        found = check(points, max_points=2, max_voxels=max_voxels, **options)
        return found[3].item(), found[4].tolist()

    assert counts(5) == (6, [1, 5])
    assert counts(4) == (-10, [1, 5])
    assert counts(4, truncate=True) == (5, [1, 5])
    with pytest.warns(UserWarning, match="beyond max_voxels=4"):
        _, indices, _ = ops.voxelize(points, *GRID.values(), 2, 4)
    assert indices[:, 0].tolist() == [0, 1, 1, 1, 1]


@pytest.mark.gpu
def test_one_graph_serves_frames_of_any_size():
    points, count = torch.zeros(20_000, 5, device="cuda"), torch.zeros(1).int().cuda()
    settings = {**PILLARS, "coors_range": NUSCENES_RANGE, "mean": True, "padded": True}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = ops.voxelize(points, point_count=count, **settings)
    for size in (20_000, 0, 777, 1, 15_000):
        points[:size], count[0] = lidar_points(size, seed=size), size
        graph.replay()
        assert_same(found, ops.voxelize(points[:size].cpu(), **settings))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(5, 2)}, r"points must be \[N, C\]"),
        ({"point_count": torch.zeros(2).int()}, "one count for each frame"),
        ({"voxel_size": [1, 1]}, "voxel_size must have 3"),
        ({"voxel_size": [1, 1, math.nan]}, "voxel_size must be positive"),
        ({"voxel_size": [1, 1, 1e-7]}, "1 to 2,000,000 voxels"),
        ({"coors_range": [1, 1, 1, 0, 0, 0]}, "1 to 2,000,000 voxels"),
        ({"max_points": 0}, "max_points must be"),
        ({"max_voxels": 10**9}, "at most 2,000,000,000 elements"),
        ({"max_voxels": -1, "mean": True}, "need max_points and max_voxels"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(opgraft.Error, match=message):
        ops.voxelize(**{"points": torch.zeros(5, 3), **GRID, **change})


@pytest.mark.slow
def test_opcheck(device):
    points = torch.randn(2, 30, 4, device=device, requires_grad=True)
    settings = {**GRID, "max_points": 2, "max_voxels": 20, "mean": True}
    torch.library.opcheck(torch.ops.opgraft.voxelize.default, (points, None), settings)


@pytest.mark.parametrize("frames", [(), (3,)])
@pytest.mark.parametrize("mean", [False, True])
def test_the_standard_form(cli, tmp_path, frames, mean):
    def both(points, count):
        found = ops.voxelize(
            points, *GRID.values(), 3, 30, point_count=count, mean=mean, padded=True
        )
        return *found, ops.dynamic_voxelize(points, count, **GRID)

    def inputs(size, spread=1.0):
        points = torch.randn(*frames, size, 4) * spread
        points[..., 5::9, 1] = math.nan
        return points, torch.randint(size // 2, size + 2, frames or (1,)).int()

    path, lowered = tmp_path / "m.onnx", tmp_path / "lowered.onnx"
    axes = {"input_names": ["points"], "dynamic_axes": {"points": {len(frames): "n"}}}
    torch.onnx.export(Lambda(both), inputs(9), path, dynamo=False, **axes)
    assert cli("lower", path, "-o", lowered)[0] == 0
    assert "voxelize" in set(op_types(path)) - set(op_types(lowered))
    for session in map(opgraft.session, (path, lowered)):
        for each in (inputs(200, 0.2), inputs(300), inputs(0)):
            torch.testing.assert_close(run_session(session, *each), both(*each))


class _Voxelization(torch.autograd.Function):
    """Has the form of mmcv's."""

    @staticmethod
    def forward(ctx, points, voxel_size, coors_range, max_points=35, max_voxels=20000):
        return one_point_at_a_time(points, voxel_size, coors_range, max_points, max_voxels)


class _LastComeFirst(torch.autograd.Function):
    @staticmethod
    def forward(ctx, points, voxel_size, coors_range, max_points=35, max_voxels=20000):
        return one_point_at_a_time(points.flip(0), voxel_size, coors_range, max_points, max_voxels)


voxelization, last_come_first = _Voxelization.apply, _LastComeFirst.apply


class VoxelLayer(torch.nn.Module):
    def forward(self, points):
        return *voxelization(points, *GRID.values(), 3, 20), voxelization(
            points, *GRID.values(), -1
        )


class OtherLayer(torch.nn.Module):
    def forward(self, points):
        return last_come_first(points, *GRID.values())


def test_graft_recognises_mmcvs_function_by_its_results():
    points = torch.randn(100, 4)
    for model, expected in [(VoxelLayer(), [True, True]), (OtherLayer(), [False])]:
        grafted = opgraft.graft(model, points[:50])
        assert [each.grafted for each in grafted.graft_report] == expected
        assert_same(grafted(points), model(points))


@pytest.mark.slow
def test_a_model_that_calls_mmcvs_function_exports(tmp_path):
    model, path = VoxelLayer().eval(), tmp_path / "m.onnx"
    opgraft.export(model, (torch.randn(50, 4),), path, ({0: Dim.DYNAMIC},), graft=True)
    assert {"voxelize", "dynamic_voxelize"} <= set(op_types(path))
    for points in (torch.randn(7, 4), torch.randn(300, 4)):
        assert_same(run_session(opgraft.session(path), points), model(points))


@pytest.mark.gpu
def test_through_the_plugin_interface(dtype):
    settings = {**GRID, "max_points": 3, "max_voxels": 50, "mean": True, "truncate": False}
    calls = [
        (torch.randn(frames, size, 4).to("cuda", dtype), torch.full([frames], 99).int().cuda())
        for frames, size in [(3, 500), (1, 7)]
    ]
    plugin = HostedOp(ops.voxelize, calls, settings)
    for inputs in calls:
        assert_matches_oracle(ops.voxelize, plugin(*inputs), *inputs, **settings)
