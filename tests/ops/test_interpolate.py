"""The interpolate kernels against PyTorch in float64."""

import itertools
import math

import pytest
import torch
from interpolate_cases import Call, assert_equals_pytorch, random_calls
from support import assert_matches_oracle, pytorchs_samples, run_under_isa
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.pytorch.reference import call_reference


def check(call, dtype=torch.float32, device="cpu"):
    x = call.make_input(dtype, device)
    assert_equals_pytorch(ops.interpolate(x, **call.arguments), x, call.arguments)


def test_random_calls(device, dtype):
    for call in random_calls(600, seed=str(dtype)):
        check(call, dtype, device)


def check_random_calls():
    for call, dtype in zip(random_calls(600, 0), [torch.float32, torch.float16] * 300, strict=True):
        check(call, dtype)


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_calls)


def call(shape, size, mode, channels_last=False, **rest):
    return Call(shape, {"size": size, "mode": mode, **rest}, channels_last)


# Named after the CUDA kernel and the part of it that each is shaped to reach.
PATHS = {
    "doubling": call((2, 5, 21, 40), (42, 80), "nearest"),
    "doubling_odd_rows": call((2, 5, 21, 3), (42, 6), "nearest"),
    "doubling_channels_last": call((2, 24, 21, 13), (42, 26), "nearest-exact", True),
    "tiled_packs": call((2, 75, 32, 40), (128, 160), "bilinear"),
    "tiled_gathered": call((1, 9, 150, 296), (259, 518), "bilinear", align_corners=True),
    "tiled_parts_of_rows": call((1, 2, 30, 1500), (70, 4101), "bicubic"),
    "tiled_cubic_packs": call((1, 3, 90, 160), (270, 480), "bicubic"),
    "tiled_three_channels": call((2, 3, 90, 500), (131, 1000), "bilinear", True),
    "tiled_many_odd_channels": call((1, 150, 16, 20), (64, 80), "bilinear", True),
    "tiled_volumes": call((1, 9, 12, 20, 32), (24, 40, 64), "trilinear"),
    "tiled_signals": call((7, 33, 1000), 2777, "linear"),
    "direct_packs": call((2, 40, 37, 37), (64, 64), "bicubic", True),
    "direct_packs_in_volumes": call((1, 16, 9, 10, 11), (13, 21, 20), "trilinear", True),
    "direct_shrinking": call((2, 3, 540, 960), (56, 57), "bilinear"),
    "reduce_four_rows_open": call((8, 3, 540, 960), (112, 112), "bicubic", antialias=True),
    "reduce_two_rows_open": call((8, 3, 301, 1201), (150, 333), "bilinear", antialias=True),
    "reduce_three_channels": call((2, 3, 540, 960), (112, 112), "bicubic", True, antialias=True),
    "reduce_one_axis_only": call((2, 3, 40, 960), (90, 100), "bicubic", antialias=True),
    "reduce_small_planes": call((2, 300, 65, 65), (6, 6), "area"),
    "reduce_channel_tiles": call((2, 200, 65, 65), (6, 6), "area", True),
    "reduce_volumes": call((1, 4, 30, 40, 48), (7, 9, 11), "area"),
    "reduce_to_a_mean": call((3, 50, 7, 7), (1, 1), "area"),
    "huge_image": call((1, 3, 900, 1500), (1, 1), "area"),
    "huge_signal": call((1, 2, 300_000), 1, "area"),
    "huge_filter": call((1, 3, 700, 1300), (2, 3), "bicubic", True, antialias=True),
}


@pytest.mark.parametrize("name", PATHS)
def test_each_kernel(launch, dtype, name):
    x, arguments = PATHS[name].make_input(dtype, launch.device), PATHS[name].arguments
    y = launch(ops.interpolate, x, **arguments)
    assert_equals_pytorch(y, x, arguments)
    assert (y.movedim(1, -1) if PATHS[name].channels_last else y).is_contiguous()
    assert torch.equal(y, ops.interpolate(x, **arguments))


def test_pytorchs_own_samples(device):
    names = ["size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"]
    for mode in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"):
        for sample in pytorchs_samples("interpolate", device, variant=mode):
            arguments = dict(zip(names, sample.args, strict=False)) | sample.kwargs
            result = ops.interpolate(sample.input, *sample.args, **sample.kwargs)
            assert_equals_pytorch(result, sample.input, arguments)


FACTORS = [0.1, 0.3, 1 / 3, 0.5, 0.7, 224 / 706, 0.999, 1.1, 4 / 3, 1.7, 2.3, math.pi]


@pytest.mark.parametrize("factor", FACTORS)
def test_output_sizes_equal_pytorchs(factor):
    signal = torch.empty(0, 1, 4096)
    for width in range(math.ceil(1 / factor), 4097):
        x = signal[..., :width]
        expected = functional.interpolate(x, scale_factor=factor).shape
        assert ops.interpolate(x, scale_factor=factor).shape == expected


def test_nearest_picks_pytorchs_pixels(device):
    for length, out in itertools.product(range(1, 90, 3), range(1, 200, 2)):
        x = torch.arange(length, dtype=torch.float32).view(1, 1, -1)
        y = ops.interpolate(x.to(device), out)
        assert torch.equal(y.cpu(), functional.interpolate(x, out)), (length, out)


@pytest.mark.parametrize("factor", [1.19, 2.19])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("height", [5, 150])
def test_factors_that_give_a_round_size(device, height, mode, factor):
    check(Call((1, 2, height, 5), {"scale_factor": factor, "mode": mode}), device=device)


def test_known_values(device):
    x = torch.tensor([[[0.0, 1.0]]], device=device)
    assert ops.interpolate(x, 4, mode="linear").flatten().tolist() == [0, 0.25, 0.75, 1]
    aligned = ops.interpolate(x, 4, mode="linear", align_corners=True)
    assert aligned.flatten().tolist() == pytest.approx([0, 1 / 3, 2 / 3, 1])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [16, 74])
def test_antialiasing(device, dtype, size, mode):
    check(call((1, 2, 37, 37), size, mode, antialias=True), dtype, device)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("sizes", [[19], [70], [4, 20, 19]])
def test_ranks_that_pytorch_lacks(device, sizes, antialias, mode):
    x = torch.randn(2, 3, *(9, 11, 50)[-len(sizes) :], device=device)
    attributes = {"size": sizes, "mode": mode, "antialias": antialias}
    assert_matches_oracle(ops.interpolate, ops.interpolate(x, **attributes), x, **attributes)


def test_the_reference_is_pytorchs_op():
    for each in random_calls(150, seed=1):
        x = each.make_input()
        [y] = call_reference(ops.interpolate, [x], each.arguments)
        assert_equals_pytorch(y, x, each.arguments)


@pytest.mark.parametrize("name", ["tiled_packs", "tiled_signals", "reduce_four_rows_open"])
def test_a_nan_reaches_only_its_neighbours(device, name):
    x, arguments = PATHS[name].make_input(), PATHS[name].arguments
    x[(1, 1, *(extent // 2 for extent in x.shape[2:]))] = math.nan
    spoilt = ops.interpolate(x.to(device), **arguments).isnan().cpu()
    assert spoilt.any()
    assert not (spoilt & ~functional.interpolate(x, **arguments).isnan()).any()


def test_a_mean_over_infinities_is_infinite(device):
    x = torch.randn(2, 3, 65, 65)
    x[0, 1, 10] = x[1, 2, :, 64] = -math.inf
    for size in (6, 30, 100):
        y = ops.interpolate(x.to(device), size, mode="area")
        torch.testing.assert_close(y.cpu(), functional.interpolate(x, size, mode="area"))


@pytest.mark.parametrize(
    ("shape", "size"), [((0, 3, 4, 4), (2, 5)), ((1, 0, 4), (3,)), ((1, 3, 0, 4), (0, 2))]
)
def test_empty_outputs(device, shape, size):
    assert ops.interpolate(torch.empty(shape, device=device), size).shape == (*shape[:2], *size)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((3, 4), {"size": [2]}, "3, 4 or 5 axes"),
        ((1, 3, 4), {}, "exactly one of"),
        ((1, 3, 4), {"size": 2, "scale_factor": 2}, "exactly one of"),
        ((1, 3, 4), {"size": (2, 2)}, "one entry for each axis"),
        ((1, 3, 4), {"size": -1}, "negative"),
        ((1, 3, 0), {"size": 2}, "empty axis"),
        ((1, 3, 4), {"scale_factor": 0}, "scale_factor must be"),
        ((1, 3, 4), {"scale_factor": math.nan}, "scale_factor"),
        ((1, 3, 4), {"size": 2, "mode": "bilinear"}, "4 axes"),
        ((1, 3, 4, 4), {"size": 2, "mode": "trilinear"}, "5 axes"),
        ((1, 3, 4), {"size": 2, "mode": "lanczos"}, "lanczos"),
        ((1, 3, 4), {"size": 2, "align_corners": False}, "align_corners must be None"),
        ((1, 3, 4), {"size": 2, "antialias": True}, "linear or cubic"),
        ((1, 1, 4), {"size": 2**28 + 1}, r"2\^28"),
        ((1, 1, 32769, 65536), {"size": 2}, r"2\^31"),
    ],
)
def test_refusals(shape, arguments, message):
    with pytest.raises((opgraft.Error, RuntimeError), match=message):
        ops.interpolate(torch.empty(shape, device="meta"), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_more_than_2_to_the_31_elements(channels_last):
    if torch.cuda.mem_get_info()[0] < 8e9:
        pytest.skip("needs 8 GB of GPU memory")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(70, 8, 500, 500, dtype=torch.float16, device="cuda", memory_format=layout)
    for arguments in ({"size": 2000, "mode": "bilinear"}, {"size": 100, "mode": "area"}):
        y = ops.interpolate(x.normal_(), **arguments)
        assert_equals_pytorch(y[-1:, -1:], x[-1:, -1:], arguments)
        x = y


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
def test_gradients_equal_pytorchs(device, mode):
    x = torch.randn(2, 3, 7, 9, device=device, requires_grad=True)
    weights = torch.randn(2, 3, 11, 5, device=device)
    ours, theirs = (
        torch.autograd.grad(resize(x, (11, 5), mode=mode), x, weights)
        for resize in (ops.interpolate, functional.interpolate)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("sizes", "attributes"),
    [
        ([5, 12], {"mode": "bicubic"}),
        (None, {"size": [5, 12], "mode": "nearest"}),
        (None, {"scale_factor": [0.7, 1.5], "mode": "bilinear"}),
    ],
)
def test_opcheck(device, sizes, attributes):
    x = torch.randn(2, 3, 10, 9, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.opgraft.interpolate.default, (x, sizes), attributes)


def test_compiles_once_for_all_sizes():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend, dynamic=True, fullgraph=True)
    def resize_like(x, other):
        return ops.interpolate(
            ops.interpolate(x, scale_factor=0.7), other.shape[2:], mode="bicubic"
        )

    for height, width in [(20, 30), (90, 17)]:
        x, other = torch.randn(2, 3, height, width), torch.empty(2, 3, width + 5, height + 6)
        shrunk = functional.interpolate(x, scale_factor=0.7)
        arguments = {"size": other.shape[2:], "mode": "bicubic"}
        assert_equals_pytorch(resize_like(x, other), shrunk, arguments)
    assert len(graphs) == 1
