"""grid_sample: its kernels against the float64 oracle, and the nodes that it replaces."""

import functools
import itertools
import math
import random
import struct

import pytest
import torch
from node_checks import (
    assert_foreign_node_equals,
    assert_foreign_node_stays,
    assert_node_stays,
    fp32_and_fp16,
)
from support import (
    assert_matches_oracle,
    channels_last,
    op_types,
    plain_session,
    pytorchs_samples,
    run_session,
    run_under_isa,
    text_model,
    unaligned,
)
from torch.nn import functional

import opgraft
from opgraft import ops

MODES = ["bilinear", "nearest", "bicubic"]
PADDINGS = ["zeros", "border", "reflection"]
NAN, INF = math.nan, math.inf

modes = pytest.mark.parametrize("mode", MODES)
paddings = pytest.mark.parametrize("padding_mode", PADDINGS)
alignments = pytest.mark.parametrize("align_corners", [False, True])


def scattered(n, *extents, reach=1.5):
    return (torch.rand(n, *extents, len(extents)) * 2 - 1) * reach


def warp(n, *extents):
    """A smooth grid that leaves x on every side."""
    axes = torch.meshgrid(*(torch.linspace(-1.05, 1.05, e) for e in extents), indexing="ij")
    identity = torch.stack(axes[::-1], -1)
    return identity + 0.04 * torch.sin(5 * identity.flip(-1) + scattered(n, *[1] * len(extents)))


def torn(n, *extents):
    """A warp with a few strays, so that some tiles cover far more of x than their neighbours."""
    grid = warp(n, *extents)
    return torch.where(torch.rand(n, *extents, 1) < 1e-3, scattered(n, *extents), grid)


def near_tie(x, grid, align_corners):
    """The points at which rounding decides which pixel is the nearest."""
    sizes = torch.tensor(x.shape[:1:-1], device=grid.device)
    position = (grid.double() * (sizes - int(align_corners)) + sizes - 1) / 2
    return ((position % 1 - 0.5).abs() < 1e-3).any(-1).unsqueeze(1)


def check(y, x, grid, **attributes):
    if attributes["mode"] != "nearest":
        assert_matches_oracle(ops.grid_sample, y, x, grid, **attributes)
        return
    expected = ops.grid_sample.reference(x.double(), grid.double(), **attributes).to(y.dtype)
    expected = torch.where(near_tie(x, grid, attributes["align_corners"]), y, expected)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True, check_stride=False)


def sample_and_check(x, grid, **attributes):
    check(ops.grid_sample(x, grid, **attributes), x, grid, **attributes)


@modes
@paddings
@alignments
@pytest.mark.parametrize("sizes", [(5, 7), (4, 5, 7)], ids=["4d", "5d"])
def test_every_attribute_type_and_layout(device, dtype, sizes, mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    x = torch.randn(2, 3, *sizes).to(device, dtype)
    grid = scattered(2, *(size - 1 for size in sizes)).to(device)
    for source, points in itertools.product([x, channels_last(x)], [grid, grid.to(dtype)]):
        y = ops.grid_sample(source, points, **attributes)
        assert (y.dtype, y.is_contiguous()) == (dtype, source.is_contiguous())
        check(y, source, points, **attributes)


def check_random_problems(device, count):
    """Axes shorter than a window, channels around every vector width, more points than a batch."""
    choice = random.Random(0).choice
    for _ in range(count):
        dims, n = choice([2, 3]), choice([1, 3])
        dtype = choice([torch.float32, torch.float16, torch.bfloat16])
        channels = choice([1, 2, 3, 4, 5, 8, 15, 16, 17, 24, 35])
        x = torch.randn(n, channels, *(choice([1, 2, 3, 4, 5, 11]) for _ in range(dims)))
        extents = [choice([1, 2, 7, 29] if dims == 2 else [1, 3, 9]) for _ in range(dims)]
        grid = scattered(n, *extents, reach=choice([1, 1.5, 6]))
        grid[:, 0, 0] /= 6  # Some points fall inside, or the relative error would mean little.
        x, grid = x.to(device, dtype), grid.to(device, choice([dtype, torch.float32]))
        x = choice([x, channels_last(x)])
        sample_and_check(
            choice([x, unaligned(x)]),
            choice([grid, unaligned(grid)]),
            mode=choice(MODES),
            padding_mode=choice(PADDINGS),
            align_corners=choice([False, True]),
        )


def test_random_problems(device):
    check_random_problems(device, 500)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_problems, "cpu", 300)


# Large enough for the CUDA kernel that each is named after: x's shape, the grid's kind and extents.
LARGE = {
    "tiles": ((2, 9, 150, 202), warp, (149, 203)),
    "tiles_of_odd_width": ((2, 18, 65, 301), warp, (67, 299)),
    "tiles_of_two_channels": ((1, 2, 500, 530), warp, (501, 531)),
    "tiles_of_three_channels": ((1, 3, 400, 450), warp, (400, 450)),
    "tiles_of_four_channels": ((3, 4, 200, 221), warp, (200, 221)),
    "tiles_of_whole_planes": ((2, 70, 50, 60), scattered, (65, 65)),
    "tiles_too_large_to_stage": ((1, 13, 300, 300), torn, (300, 300)),
    "tiles_of_a_list": ((1, 7, 340, 360), scattered, (1, 80001)),
    "tiles_of_a_narrow_grid": ((1, 7, 340, 360), scattered, (20001, 4)),
    "tiles_in_5d": ((2, 6, 15, 40, 78), warp, (15, 39, 77)),
    "tiles_of_three_channels_in_5d": ((4, 3, 15, 40, 78), warp, (15, 39, 77)),
    "tiles_of_a_list_in_5d": ((1, 11, 50, 48, 50), scattered, (1, 1, 100001)),
    "resident_planes": ((2, 7, 91, 111), scattered, (20001, 4)),
    "resident_volumes": ((1, 11, 15, 21, 25), scattered, (1, 1, 100001)),
    "resident_small_planes": ((3, 170, 17, 27), warp, (17, 27)),
    "planes_shrunk": ((1, 19, 500, 500), warp, (250, 251)),
    "planes_interleaved": ((1, 19, 500, 500), scattered, (250, 251)),
    "planes_one_by_one": ((2, 5, 400, 450), scattered, (2001, 8)),
    "one_plane": ((301, 1, 55, 31), scattered, (9, 9)),
    "one_large_plane": ((1, 1, 500, 550), warp, (501, 551)),
}


@modes
@pytest.mark.parametrize("name", LARGE)
def test_large_problems(launch, name, mode):
    shape, make_grid, extents = LARGE[name]
    if mode == "bicubic" and len(extents) == 3:
        extents = tuple(min(extent, 12) for extent in extents)  # One kernel serves every size.
    choice = random.Random(name + mode).choice
    x, grid = torch.randn(shape, device=launch.device), make_grid(shape[0], *extents)
    x[(0, -1, *[1] * len(extents))] = NAN  # Next to a corner, where windows are moved over it.
    variants = [(torch.float32, x.clone), (torch.float16, x.half), (torch.bfloat16, x.bfloat16)]
    variants += [(torch.float32, lambda: unaligned(x.half()))]
    for grid_type, make_x in variants if x.is_cuda else [choice(variants)]:
        source, points = make_x(), grid.to(x.device, grid_type)
        attributes = {"mode": mode, "padding_mode": choice(PADDINGS), "align_corners": False}
        y = launch(ops.grid_sample, source, points, **attributes)
        check(y, source, points, **attributes)
        assert torch.equal(
            y.nan_to_num(), ops.grid_sample(source, points, **attributes).nan_to_num()
        )


@pytest.mark.gpu
@modes
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_large_images_with_a_few_interleaved_channels(dtype, channels, mode):
    x = channels_last(torch.randn(2, channels, 371, 373, dtype=dtype, device="cuda"))
    x[1, -1, 1, 1] = NAN
    grid = warp(2, 371, 373).cuda()
    attributes = {"mode": mode, "padding_mode": "zeros", "align_corners": False}
    check(ops.grid_sample(x, grid, **attributes), x, grid, **attributes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("sizes", [(1, 2), (2, 2), (5, 7)])
def test_three_channels_loaded_as_words_ignore_their_neighbours(dtype, offset, sizes):
    count = 3 * 3 * math.prod(sizes)
    storage = torch.full((count + 2,), NAN, dtype=dtype, device="cuda")
    x = storage[offset : offset + count].normal_().view(3, *sizes, 3).movedim(-1, 1)
    grid = scattered(3, 20, 21).cuda()
    sample_and_check(x, grid, mode="bilinear", padding_mode="border", align_corners=True)


def test_pytorchs_own_samples(device):
    for sample in pytorchs_samples("grid_sample", device):
        grid, *positional = sample.args
        named = dict(zip(["mode", "padding_mode", "align_corners"], positional, strict=False))
        sample_and_check(sample.input, grid, **named, **sample.kwargs)


@paddings
@alignments
def test_the_reference_in_5d_is_bicubic_in_each_pair_of_axes(padding_mode, align_corners):
    attributes = {"mode": "bicubic", "padding_mode": padding_mode, "align_corners": align_corners}
    image, grid = torch.randn(2, 3, 4, 5).double(), scattered(2, 6, 7, reach=4).double()
    expected = functional.grid_sample(image, grid, **attributes)
    for axis in range(3):  # The new one, of one pixel, is sampled at its centre.
        coordinates = list(grid.unbind(-1))
        coordinates.insert(axis, torch.zeros_like(coordinates[0]))
        volume, points = image.unsqueeze(-1 - axis), torch.stack(coordinates, -1).unsqueeze(1)
        y = ops.grid_sample.reference(volume, points, **attributes)
        torch.testing.assert_close(y.squeeze(2), expected)


def sample_row(device, row, columns, **attributes):
    x = torch.tensor(row, device=device).reshape(1, 1, 1, -1)
    grid = torch.tensor([[column, 0.0] for column in columns], device=device)
    return ops.grid_sample(x, grid[None, None], **attributes).flatten().tolist()


def test_known_values(device):
    assert sample_row(device, [0.0, 10.0], [0]) == [5]
    assert sample_row(device, [3.0, 4.0], [9], padding_mode="border") == [4]


def test_nearest_rounds_ties_to_even(device):
    y = sample_row(device, [1.0, 2.0, 3.0, 4.0], [-1, -0.5, 0, 0.5, 1], mode="nearest")
    assert y == [1, 1, 3, 3, 0]


def test_a_wide_half_image_survives_an_identity_warp(device):
    x = torch.randn(1, 1, 2, 3840, device=device).half()
    grid = functional.affine_grid(torch.eye(2, 3, device=device)[None], x.shape, True)
    y = ops.grid_sample(x, grid, align_corners=True)
    assert (y - x).float().norm() < 1e-3 * x.float().norm()


@modes
@paddings
@alignments
@pytest.mark.parametrize("size", [1, 3, 40])
def test_wild_coordinates(device, size, mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    wild = torch.tensor([NAN, -INF, INF, -3e38, 3e38, -7e7, 7e7])
    tame = torch.tensor([-99.0, -99, 99, -99, 99, -99, 99])
    if padding_mode == "reflection":
        tame[:] = -1
    elif align_corners and size == 1:  # Every finite coordinate names the only pixel.
        wild, tame = wild[3:], tame[3:]
    x, grid = torch.randn(1, 2, size, size, device=device), scattered(1, 20, 20, reach=1)
    choices = torch.randint(3 * len(wild), grid.shape)

    def among_ordinary_points(values):
        return torch.where(choices < len(wild), values[choices % len(wild)], grid).to(device)

    y = ops.grid_sample(x, among_ordinary_points(wild), **attributes)
    check(y, x, among_ordinary_points(tame), **attributes)


@modes
@paddings
@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("dims", [2, 3])
def test_non_finite_pixels_reach_only_the_points_that_tap_them(
    device, dims, poison, mode, padding_mode
):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": False}
    grid = scattered(1, *[40 if dims == 2 else 15] * dims, reach=1.2).to(device)
    for channels, layout in itertools.product([1, 3, 16], [torch.clone, channels_last]):
        x = torch.randn(1, channels, *[6] * dims, device=device)
        x[(0, 0, *[1] * dims)] = x[(0, -1, *[-1] * dims)] = poison
        y = ops.grid_sample(layout(x), grid, **attributes)
        expected = ops.grid_sample.reference(x.double(), grid.double(), **attributes).float()
        is_finite = expected.isfinite()
        assert not is_finite.all()
        assert torch.equal(y.isfinite(), is_finite)
        torch.testing.assert_close(y[is_finite], expected[is_finite])


@pytest.mark.parametrize(
    ("x", "grid"),
    [((0, 3, 4, 4), (0, 2, 2, 2)), ((1, 0, 4, 4), (1, 2, 2, 2)), ((1, 3, 0, 4), (1, 0, 2, 2))],
)
def test_empty_outputs(device, x, grid):
    y = ops.grid_sample(torch.empty(x, device=device), torch.empty(grid, device=device))
    assert y.shape == (*x[:2], *grid[1:3])


@pytest.mark.parametrize(
    ("x", "grid", "message"),
    [
        ((1, 3, 4), (1, 2, 1), r"x must be \[N, C, H, W\]"),
        ((1, 3, 4, 4), (1, 2, 2, 2, 2), "rank of x"),
        ((1, 3, 4, 4), (2, 2, 2, 2), "batch size of x"),
        ((1, 3, 4, 4), (1, 2, 2, 3), "last extent"),
        ((1, 3, 0, 4), (1, 2, 2, 2), "a pixel to sample"),
        ((1, 1, 1, 2**24), (1, 1, 1, 2), "spatial extents"),
        ((1, 1, 32769, 65536), (1, 1, 1, 2), "2,000,000,000 pixels"),
        ((2, 1, 1, 1), (2, 32768, 32768, 2), "2,000,000,000 points"),
    ],
)
def test_refusals(x, grid, message):
    half = functools.partial(torch.empty, dtype=torch.float16, device="meta")
    with pytest.raises((opgraft.Error, RuntimeError), match=message):
        ops.grid_sample(half(x), half(grid))


def test_an_unknown_mode_is_refused():
    with pytest.raises(opgraft.Error, match="linear"):
        ops.grid_sample(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2), mode="linear")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_more_than_2_to_the_31_elements(layout):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    x = torch.empty(3, 184, 2048, 2048, dtype=torch.float16, device="cuda", memory_format=layout)
    grid = warp(3, 2048, 2048).cuda()
    attributes = {"mode": "bilinear", "padding_mode": "zeros", "align_corners": False}
    y = ops.grid_sample(x.normal_(), grid, **attributes)
    check(y[-1:, -2:], x[-1:, -2:], grid[-1:], **attributes)


@pytest.mark.parametrize(("opset", "mode"), [(16, "bilinear"), (20, "linear")])
def test_grid_sample_in_both_spellings(cli, tmp_path, opset, mode):
    graph = f"""g (float[1,1,1,2] x, float[1,1,1,2] grid) => (float[1,1,1,1] y) {{
        y = GridSample<mode = "{mode}">(x, grid) }}"""
    path = text_model(tmp_path / "m.onnx", graph, opset)
    cli("graft", path, "-o", path, "--target", "onnxruntime")
    assert op_types(path) == ["grid_sample"]
    x, grid = torch.tensor([[[[0.0, 10]]]]), torch.zeros(1, 1, 1, 2)
    assert run_session(plain_session(path, opgraft.library_path()), x, grid).item() == 5


def grid_sample_graph(attributes="", x="float[1, 1, 2, 2]"):
    return f"g ({x} x, {x} grid) => ({x} y) {{ y = GridSample{attributes}(x, grid) }}"


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        (grid_sample_graph('<mode = "area">'), 'got "area"'),
        (grid_sample_graph(x="double[1, 1, 2, 2]"), "got float64"),
    ],
)
def test_a_form_that_is_not_reproduced_stays(cli, tmp_path, graph, why):
    assert_node_stays(cli, tmp_path, graph, why)


def sampler(mode, padding, aligned):
    return lambda x, grid: functional.grid_sample(x, grid, mode, padding, aligned)


def packed(mode, padding, aligned):
    return struct.pack("<5qiiBi", 3, 5, 7, 4, 6, mode, padding, aligned, 0)


# The domain and type, the opset, the attributes, and what the node means.
FOREIGN_NODES = [
    (
        "::GridSampler",
        10,
        {"interpolationmode": 0, "paddingmode": 1, "aligncorners": 1},
        sampler("bilinear", "border", True),
    ),
    (
        "::GridSampler",
        11,
        {"interpolation_mode": 1, "padding_mode": 2, "align_corners": 0},
        sampler("nearest", "reflection", False),
    ),
    (
        "::TRT_PluginV2",
        11,
        {"name": "GridSampler", "version": "1", "namespace": "", "data": packed(0, 2, 1)},
        sampler("bilinear", "reflection", True),
    ),
    ("mmdeploy::grid_sampler", 11, {"interpolation_mode": 2}, sampler("bicubic", "zeros", False)),
    ("mmcv::grid_sampler", 12, {}, sampler("bilinear", "zeros", False)),
]


@fp32_and_fp16
@pytest.mark.parametrize(("name", "opset", "attributes", "meaning"), FOREIGN_NODES)
def test_other_projects_nodes(cli, tmp_path, name, opset, attributes, meaning, dtype):
    assert_foreign_node_equals(meaning, cli, tmp_path, name, opset, attributes, dtype, inputs=2)


@pytest.mark.parametrize(
    ("name", "attributes", "inputs", "why"),
    [
        ("::GridSampler", {"paddingmode": 3}, 2, "its padding mode must be 0 to 2, got 3"),
        ("::GridSampler", {}, 1, "it must have 2 inputs and one output, got 1 and 1"),
        ("::TRT_PluginV2", {"name": "GridSampler", "data": b"\xff"}, 2, "53 bytes, got 1"),
    ],
)
def test_a_malformed_node_stays(cli, tmp_path, name, attributes, inputs, why):
    assert_foreign_node_stays(cli, tmp_path, name, attributes, inputs, why)
