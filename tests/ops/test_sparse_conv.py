"""The sparse ops against dense convolution in float64, and against their references."""

import itertools
import math
import random
import time

import pytest
import torch
from support import Lambda, assert_matches_oracle, run_session, run_under_isa, unaligned
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.base.accuracy import BOUNDS
from opgraft.bundled.sparse_conv.geometry import Geometry
from opgraft.pytorch.hosted import HostedOp
from opgraft.pytorch.oracle import exact_outputs

WILD = [-1, -(2**31), 2**31 - 1, 2**30, 99]


def count_of(rows, device="cpu"):
    return torch.tensor([rows], dtype=torch.int32, device=device)


def draw_sites(choice, grid):
    """Returns indices and a count. The rows after the count are junk."""
    cells = math.prod(grid)
    rows = choice([0, 1, cells // 8, cells // 2, cells])
    sites = torch.stack(torch.unravel_index(torch.randperm(cells)[:rows], grid), 1)
    if rows and choice([False, True]):
        extra = sites[torch.randint(rows, (6,))]  # Three duplicates, and three outside the grid.
        extra[3:, choice(range(len(grid)))] = choice(WILD)
        sites = torch.cat([sites, extra])[torch.randperm(rows + 6)]
    junk = torch.randint(3, (choice([0, 0, 7]), len(grid)))
    return torch.cat([sites, junk]).int(), count_of(len(sites))


def draw_layer(choice):
    rank = choice([1, 2, 3, 3])
    while True:
        options = {
            "kernel_size": [1, 2, 3, 3, 4],
            "stride": [1, 2, 2, 3, 4],
            "padding": [0, 1, 2],
            "dilation": [1, 1, 2, 3],
        }
        layer = {name: [choice(each) for _ in range(rank)] for name, each in options.items()}
        layer["grid"] = [choice([1, 3]), *(choice([1, 4, 7, 9]) for _ in range(rank))]
        geometry = Geometry.of({**layer, "transposed": choice([False, False, True])})
        if min(geometry.output_shape) >= 1:
            return geometry


def densely(features, indices, count, grid):
    """[batch, C, ...] in float64. Of several rows at one site, the first counts."""
    dense = torch.zeros(*grid, features.shape[1], dtype=torch.float64)
    for row in reversed(range(int(count))):
        site = indices[row].tolist()
        if all(0 <= x < extent for x, extent in zip(site, grid, strict=True)):
            dense[tuple(site)] = features[row].double()
    return dense.movedim(-1, 1)


def dense_convolution(x, weight, geometry):
    rank, weight = len(geometry.stride), weight.double().movedim(-1, 1)
    sizes = {"stride": geometry.stride, "dilation": geometry.dilation}
    if not geometry.transposed:
        y = getattr(functional, f"conv{rank}d")(x, weight, padding=geometry.padding, **sizes)
        return y[(..., *map(slice, geometry.output_shape))]
    y = getattr(functional, f"conv_transpose{rank}d")(x, weight.transpose(0, 1), **sizes)
    for axis, (first, extent) in enumerate(
        zip(geometry.padding, geometry.output_shape, strict=True)
    ):
        y = functional.pad(y.movedim(2 + axis, -1), (0, first + extent)).narrow(-1, first, extent)
        y = y.movedim(-1, 2 + axis)
    return y


def check_layer(choice, device, geometry, inputs, outputs, neighbours):
    """Runs a convolution along the map, and compares its dense result at the output sites."""
    dtype = choice([torch.float32, torch.float16, torch.bfloat16])
    channels, filters = choice([1, 5, 8, 16, 24]), choice([1, 3, 16, 24, 40, 136])
    features = torch.randn(len(inputs[0]), channels).to(dtype)
    features[int(inputs[1]) :] = math.nan
    weight = torch.randn(filters, *geometry.kernel_size, channels).to(dtype)
    bias, residual = torch.randn(filters).to(dtype), torch.randn(len(outputs[0]), filters).to(dtype)
    bias, residual, slope = choice([bias, None]), choice([residual, None]), choice([1, 0, 0.1])
    tensors = [
        x if x is None else choice([x.to(device)] * 7 + [unaligned(x.to(device))])
        for x in (features, weight, neighbours, outputs[1], bias, residual)
    ]
    y = ops.sparse_conv(*tensors, negative_slope=slope)
    assert not y[int(outputs[1]) :].any()
    grid = list(geometry.output_grid)
    found = ops.sparse_to_dense(y, *(x.to(device) for x in outputs), grid).cpu()

    expected = dense_convolution(densely(features, *inputs, geometry.grid), weight, geometry)
    if bias is not None:
        expected = (expected.movedim(1, -1) + bias).movedim(-1, 1)
    if residual is not None:
        expected = expected + densely(residual, *outputs, grid)
    expected = functional.leaky_relu(expected, slope) * occupancy(*outputs, grid)
    error = opgraft.relative_error(found.double(), expected)
    assert error <= BOUNDS[str(dtype).removeprefix("torch.")], geometry


def occupancy(indices, count, grid):
    return densely(torch.ones(len(indices), 1), indices, count, grid)


def exactly(op, device, *inputs, **attributes):
    """Calls an op on integers, and asserts that it equals its reference."""
    found = op(*(x.to(device) for x in inputs), **attributes)
    found = [x.cpu() for x in (found if isinstance(found, tuple) else [found])]
    for own, expected in zip(found, exact_outputs(op, inputs, attributes), strict=True):
        assert torch.equal(own, expected), attributes
    return found


def check_random_layers(device, rounds):
    choice = random.Random(0).choice
    for _ in range(rounds):
        geometry = draw_layer(choice)
        inputs = draw_sites(choice, geometry.grid)
        *outputs, neighbours = exactly(
            ops.sparse_output_sites, device, *inputs, **geometry.attributes()
        )
        ones = torch.ones(1, *geometry.kernel_size, 1)
        reached = dense_convolution(occupancy(*inputs, geometry.grid), ones, geometry) > 0
        assert torch.equal(occupancy(*outputs, geometry.output_grid) > 0, reached)
        assert int(outputs[1]) == reached.sum()
        check_layer(choice, device, geometry, inputs, outputs, neighbours)

        centre = [k // 2 * d for k, d in zip(geometry.kernel_size, geometry.dilation, strict=True)]
        same = {
            "stride": 1,
            "padding": centre,
            "output_shape": geometry.grid[1:],
            "transposed": False,
        }
        for layer, sources in (
            (geometry.inverse(), outputs),
            (Geometry.of(geometry.attributes() | same), inputs),
        ):
            [neighbours] = exactly(
                ops.sparse_neighbours, device, *sources, *inputs, **layer.attributes()
            )
            check_layer(choice, device, layer, sources, inputs, neighbours)


def test_random_layers(device):
    check_random_layers(device, 40 if device == "cpu" else 150)


@pytest.mark.slow
def test_the_baseline_instruction_set():
    run_under_isa("baseline", check_random_layers, "cpu", 8)


def random_convolution(rows, channels, filters, device, dtype, taps=27):
    neighbours = torch.randint(-rows, rows, (taps, rows), dtype=torch.int32).clamp(min=-1)
    shapes = [(rows, channels), (filters, taps, channels), (filters,), (rows, filters)]
    features, weight, bias, residual = (torch.randn(x).to(device, dtype) for x in shapes)
    return [features, weight, neighbours.to(device), count_of(rows - 3, device), bias, residual]


@pytest.mark.parametrize(
    ("channels", "filters"), [(5, 16), (32, 32), (128, 24), (32, 64), (128, 128), (72, 200)]
)
def test_every_tile_over_several_waves(launch, dtype, channels, filters):
    rows = 200 if launch.device == "cpu" else 3_000_000 // filters
    inputs = random_convolution(rows, channels, filters, launch.device, dtype)
    y = launch(ops.sparse_conv, *inputs, negative_slope=0)
    assert_matches_oracle(ops.sparse_conv, y, *inputs, negative_slope=0)
    assert torch.equal(y, ops.sparse_conv(*inputs, negative_slope=0))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_tiles_for_gpus_without_wgmma(cli, tmp_path):
    """A later GPU compiles the PTX for sm_80, and so runs the tiles that an A100 would."""
    assert cli("build", "--ops", "sparse_conv", "--arch", 80, "-o", tmp_path / "ops.so")[0] == 0
    convolve = opgraft.load(tmp_path / "ops.so").sparse_conv
    for dtype, filters in itertools.product([torch.float16, torch.bfloat16], [40, 64, 128, 200]):
        inputs = random_convolution(3_000_000 // filters, 72, filters, "cuda", dtype)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            y = convolve(*inputs)
            torch.cuda.synchronize()
        assert any("TileShape" in event.name for event in profile.events())
        assert_matches_oracle(ops.sparse_conv, y, *inputs)


def test_maps_of_many_sites_in_a_huge_grid(launch):
    """The grid has almost 10^12 cells, and the sites cluster at its far end."""
    rows, grid = (3000 if launch.device == "cpu" else 200_000), [9, 1000, 10_000, 10_000]
    sites = (
        torch.tensor(grid) - 1 - torch.randint(70, (rows, 4)) % torch.tensor([2, 70, 70, 70])
    ).int()
    inputs = [sites.to(launch.device), count_of(rows - 1, launch.device)]
    for op, tensors, stride in [
        (ops.sparse_output_sites, inputs, 2),
        (ops.sparse_neighbours, inputs * 2, 1),
    ]:
        attributes = {"grid": grid, "stride": [stride], "padding": [1]}
        found = launch(op, *tensors, **attributes)
        expected = exact_outputs(op, tensors, attributes)
        assert all(map(torch.equal, found if isinstance(found, tuple) else [found], expected))


def test_an_overflow_reaches_the_dense_output(launch):
    sites = torch.tensor([[0, 1, 1], [0, 5, 5]], dtype=torch.int32, device=launch.device)
    layer = {"grid": [1, 8, 8], "padding": 1}

    def network(count, capacity):
        indices, count, _ = ops.sparse_output_sites(sites, count, **layer, capacity=capacity)
        indices, count, neighbours = ops.sparse_output_sites(indices, count, **layer)
        ones = [torch.ones(x, device=launch.device) for x in ((capacity, 1), (1, 9, 1))]
        y = ops.sparse_conv(*ones, neighbours, count, fill_padding=False)
        return count, y, ops.sparse_to_dense(y, indices, count, [1, 8, 8])

    for given, capacity, expected in [
        (2, 18, 40),
        (2, 17, -18),
        (3, 18, -3),
        (-7, 18, -7),
        (0, 18, 0),
    ]:
        count, y, dense = launch(network, count_of(given, launch.device), capacity)
        assert count.item() == expected
        assert y.isnan().all() if expected < 0 else y[:expected].isfinite().all()
        assert dense.isnan().all() if expected < 0 else dense.count_nonzero() == expected


def test_rows_past_the_count_need_not_be_written(device):
    inputs = random_convolution(50, 8, 8, device, torch.float32)
    assert torch.equal(
        ops.sparse_conv(*inputs, fill_padding=False)[:47], ops.sparse_conv(*inputs)[:47]
    )


def test_a_wild_neighbour_is_a_missing_one(device, dtype):
    inputs = random_convolution(50, 8, 8, device, dtype)
    expected = ops.sparse_conv(*inputs)
    wild = torch.tensor([50, *WILD], dtype=torch.int32, device=device)[torch.randint(6, (27, 50))]
    inputs[2] = inputs[2].where(inputs[2] >= 0, wild)
    assert torch.equal(ops.sparse_conv(*inputs), expected)


@pytest.mark.parametrize(("poisoned", "filters"), [(0, 16), (1, 16), (0, 64), (1, 128)])
def test_an_infinity_reaches_only_the_rows_that_read_it(device, dtype, poisoned, filters):
    inputs = random_convolution(50, 8, filters, device, dtype)
    inputs[poisoned].view(-1)[11] = math.inf
    y = ops.sparse_conv(*inputs)
    assert 0 < y.isinf().any(1).sum() < 47
    assert_matches_oracle(ops.sparse_conv, y, *inputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": [1, 0, 8]}, "grid must be the batch size and"),
        ({"grid": [1, 8, 8, 8]}, "a column for each item of grid"),
        ({"grid": [10_001, 10_000, 10_000]}, "at most 10\\^12 cells"),
        ({"stride": 0}, "stride must have one item"),
        ({"kernel_size": [3, 3, 3]}, "kernel_size must have one item"),
        ({"kernel_size": 9}, "must fit into the padded grid"),
        ({"kernel_size": 300, "padding": 300}, "at most 65,536 taps"),
        ({"transposed": True, "stride": 10**8}, "at most 500,000,000"),
        ({"capacity": -1}, "capacity must be 0 to"),
    ],
)
def test_refusals(changes, message):
    sites = torch.zeros(4, 3, dtype=torch.int32)
    with pytest.raises(opgraft.Error, match=message):
        ops.sparse_output_sites(sites, count_of(4), **{"grid": [1, 8, 8], **changes})


@pytest.mark.slow
def test_opcheck(device):
    features, *rest = random_convolution(9, 4, 3, device, torch.float32, taps=3)
    torch.library.opcheck(torch.ops.opgraft.sparse_conv.default, (features.requires_grad_(), *rest))


def every_op(features, weight, indices, count, capacity=0):
    layer = Geometry.of({"grid": [2, 7, 8], "stride": 2, "padding": 1, "dilation": [1, 2]})
    *sites, down = ops.sparse_output_sites(indices, count, **layer.attributes(), capacity=capacity)
    up = ops.sparse_neighbours(*sites, indices, count, **layer.inverse().attributes())
    y = ops.sparse_conv(features, weight, down, sites[1], negative_slope=0.5)
    z = ops.sparse_conv(y, weight, up, count, weight[:, 0, 0].clone(), features)
    return *sites, down, up, z, ops.sparse_to_dense(y, *sites, list(layer.output_grid))


@pytest.mark.slow
def test_the_standard_form_equals_the_kernels(cli, tmp_path):
    def inputs(indices, count):
        return torch.randn(len(indices), 4), torch.randn(4, 9, 4), indices, count

    model, choice = Lambda(lambda *x: every_op(*x, capacity=20)), random.Random(1).choice
    rows = {0: torch.export.Dim.DYNAMIC}
    example = inputs(torch.ones(9, 3, dtype=torch.int32), count_of(9))
    path, lowered = tmp_path / "m.onnx", tmp_path / "lowered.onnx"
    torch.onnx.export(
        model, example, path, dynamic_shapes=((rows, {}, rows, {}),), opset_version=18
    )
    assert cli("lower", path, "-o", lowered)[0] == 0
    sessions, counts = [opgraft.session(x) for x in (path, lowered)], set()
    empty = torch.ones(0, 3, dtype=torch.int32), count_of(0)
    for sites in (empty, *(draw_sites(choice, [2, 7, 8]) for _ in range(30))):
        expected = model(*(tensors := inputs(*sites)))
        counts.add(int(expected[1].sign()))
        for session in sessions:
            torch.testing.assert_close(run_session(session, *tensors), expected, equal_nan=True)
    assert counts == {-1, 0, 1}


@pytest.mark.gpu
def test_through_the_plugin_interface(dtype):
    calls = [random_convolution(rows, 5, 16, "cuda", dtype) for rows in (300, 7)]
    plugin = HostedOp(ops.sparse_conv, calls)
    for inputs in calls:
        assert_matches_oracle(ops.sparse_conv, plugin(*inputs), *inputs)


def test_no_cell_searches_for_long():
    """In a table this small, some of these pairs start at one slot. Cell 0 hashes to 0."""
    started = time.process_time()
    for cell in range(1, 300):
        sites = (torch.tensor([[0, cell], [0, 0]], dtype=torch.int32), count_of(2)) * 2
        assert ops.sparse_neighbours(*sites, grid=[1, 300], kernel_size=1).tolist() == [[0, 1]]
    assert time.process_time() - started < 1
