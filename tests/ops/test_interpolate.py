"""interpolate: its kernels against PyTorch in float64, its ONNX node and plugin, and Resize."""

import itertools
import math
import random
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from node_checks import (
    assert_foreign_node_equals,
    assert_foreign_node_stays,
    assert_node_stays,
    fp32_and_fp16,
)
from onnx.reference import ReferenceEvaluator
from packaging.version import Version
from support import (
    Lambda,
    assert_matches_oracle,
    op_types,
    plain_session,
    pytorchs_samples,
    run_session,
    run_under_isa,
    text_model,
)
from torch.export import Dim
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.base.accuracy import error_bound, relative_error
from opgraft.graph.lower import lower
from opgraft.pytorch.hosted import HostedOp
from opgraft.pytorch.reference import call_reference

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Call(NamedTuple):
    shape: tuple[int, ...]
    arguments: dict
    channels_last: bool = False
    offset: int = 0  # Of the input in its storage, in elements.

    def make_input(self, dtype=torch.float32, device="cpu"):
        storage = torch.randn(math.prod(self.shape) + self.offset).to(device, dtype)
        n, c, *spatial = self.shape
        if self.channels_last:
            return storage[self.offset :].view(n, *spatial, c).movedim(-1, 1)
        return storage[self.offset :].view(self.shape)


def random_calls(count, seed, most_elements=60_000):
    """Extents and channels are drawn so as to cross the limits of every vector and tile."""
    draw = random.Random(seed)
    calls = []
    while len(calls) < count:
        axes = draw.choice([1, 2, 2, 2, 3])
        long_axis = draw.randrange(axes + 1)
        tops = [draw.choice([300, 2600] if a == long_axis else [9, 40]) for a in range(axes)]
        lengths = [draw.randint(1, top) for top in tops]
        sizes = [
            draw.choice([draw.randint(1, top), draw.randint(1, top), draw.randint(1, 8), n, 2 * n])
            for top, n in zip(tops, lengths, strict=True)
        ]
        for extents in (lengths, sizes):
            extents[-1] += draw.choice([0, -extents[-1] % 8])
        batch = (draw.randint(1, 3), draw.choice([1, 2, 3, 3, 5, 8, 16, 21, 72, 300]))
        if math.prod(batch) * (math.prod(lengths) + math.prod(sizes)) > most_elements:
            continue
        arguments = _random_mode(draw, axes) | _random_target(draw, lengths, sizes)
        if arguments.get("antialias") and sizes[-1] == 1 and torch.__version__ < "2.16":
            continue  # PyTorch 2.11 gets these wrong on the CPU.
        channels_last, offset = axes > 1 and draw.random() < 0.35, draw.choice([0, 0, 0, 1, 3])
        calls.append(Call((*batch, *lengths), arguments, channels_last, offset))
    return calls


def _random_mode(draw, axes):
    filters = [LINEAR[axes], "bicubic" if axes == 2 else LINEAR[axes]]
    mode = draw.choice(["nearest", "nearest-exact", "area", *filters, *filters])
    if mode not in filters:
        return {"mode": mode}
    antialias = axes == 2 and draw.random() < 0.4
    return {"mode": mode, "align_corners": draw.random() < 0.3, "antialias": antialias}


def _random_target(draw, lengths, sizes):
    if draw.random() < 0.6:
        return {"size": sizes}
    factors = [(out + draw.uniform(0.01, 0.9)) / n for n, out in zip(lengths, sizes, strict=True)]
    return {"scale_factor": factors, "recompute_scale_factor": draw.random() < 0.3}


def assert_equals_pytorch(result, x, arguments):
    """PyTorch's kernels disagree among themselves; this is the one for contiguous CPU tensors."""
    result, x = result.cpu(), x.cpu().clone(memory_format=torch.contiguous_format)
    label = f"{tuple(x.shape)} {x.dtype} {arguments}"
    plain = functional.interpolate(x.float(), **arguments)
    assert (result.shape, result.dtype) == (plain.shape, x.dtype), label
    mode = arguments.get("mode", "nearest")
    if mode == "nearest-exact":
        # Where its build fuses a multiply-add, PyTorch settles a few ties the other way.
        plain = plain.where(plain == result, _nearest_exact_unfused(x.float(), plain, arguments))
    if mode.startswith("nearest"):
        assert torch.equal(result.float(), plain), label
        return
    exact = functional.interpolate(x.double(), **arguments)
    bound = error_bound(str(x.dtype).removeprefix("torch."), relative_error(plain, exact))
    assert relative_error(result.double(), exact) <= bound, label


def _nearest_exact_unfused(x, y, arguments):
    given = {"mode": "nearest-exact", "size": list(y.shape[2:])}
    if arguments.get("scale_factor") and not arguments.get("recompute_scale_factor"):
        factors = torch.tensor(arguments["scale_factor"], dtype=torch.float64).expand(x.dim() - 2)
        given = {"mode": "nearest-exact", "scale_factor": factors.tolist()}
    return call_reference(ops.interpolate, [x], given)[0]


def check(call, dtype=torch.float32, device="cpu"):
    x = call.make_input(dtype, device)
    assert_equals_pytorch(ops.interpolate(x, **call.arguments), x, call.arguments)


def test_random_calls(device, dtype):
    for call in random_calls(600, seed=str(dtype)):
        check(call, dtype, device)


@pytest.mark.gpu
def test_random_calls_in_large_batches(dtype):
    """The CUDA kernel depends on the size of the call, so each is repeated along the batch."""
    draw = random.Random(0)
    for call in random_calls(120, seed=f"large {dtype}"):
        x = call.make_input(dtype, "cuda")
        outputs = ops.interpolate(x, **call.arguments).numel()
        copies = min(draw.choice([300_000, 8_000_000]) // outputs, 50_000_000 // x.numel())
        if call.channels_last:
            many = x.movedim(1, -1).expand(copies, *[-1] * x.dim()).flatten(0, 1).contiguous()
            many = many.movedim(-1, 1)
        else:
            many = x.repeat(copies, *[1] * (x.dim() - 1))
        y = ops.interpolate(many, **call.arguments).unflatten(0, (copies, -1))
        assert_equals_pytorch(y[-1], x, call.arguments)
        # Where a window lies in a pack decides the order of its sum.
        torch.testing.assert_close(y, y[-1].expand_as(y), rtol=2**-7, atol=1e-5)


def check_random_calls():
    for call, dtype in zip(random_calls(600, 0), [torch.float32, torch.float16] * 300, strict=True):
        check(call, dtype)


@pytest.mark.slow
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
    "bands": call((1, 21, 47, 71), (141, 213), "nearest"),
    "bands_ending_within_a_pack": call((1, 17, 64, 64), (127, 127), "nearest", True),
    "bands_of_short_rows": call((3, 401, 5, 4), (13, 9), "nearest-exact"),
    "bands_of_aligned_rows": call((2, 9, 15, 16), (60, 96), "nearest"),
    "bands_of_signals": call((1, 35, 7341), 27_675, "nearest"),
    "bands_of_volumes": call((1, 1, 76, 64, 263), (105, 177, 365), "nearest"),
    "tiled_packs": call((2, 75, 32, 40), (128, 160), "bilinear"),
    "tiled_gathered": call((1, 9, 150, 296), (259, 518), "bilinear", align_corners=True),
    "tiled_parts_of_rows": call((1, 2, 30, 1500), (70, 4101), "bicubic"),
    "tiled_cubic_packs": call((1, 3, 90, 160), (270, 480), "bicubic"),
    "tiled_three_channels": call((2, 3, 90, 500), (151, 1000), "bilinear", True),
    "tiled_many_odd_channels": call((1, 150, 16, 20), (64, 80), "bilinear", True),
    "tiled_volumes": call((1, 9, 12, 20, 32), (24, 40, 64), "trilinear"),
    "pointwise_signals": call((7, 33, 1000), 2777, "linear"),
    "direct_packs": call((2, 40, 37, 37), (96, 96), "bicubic", True),
    "direct_packs_in_volumes": call((1, 16, 9, 10, 11), (40, 42, 44), "trilinear", True),
    "pointwise_shrinking": call((2, 3, 540, 960), (56, 57), "bilinear"),
    "pointwise_one_plane": call((1, 3, 540, 960), (191, 321), "bilinear", True),
    "pointwise_one_plane_nearest": call((1, 17, 164, 164), (127, 127), "nearest", True),
    "pointwise_one_signal": call((1, 1, 70_001), 150_001, "linear"),
    "pointwise_one_volume": call((1, 3, 9, 20, 21), (13, 17, 31), "trilinear", True),
    "direct_packs_nearest": call((2, 96, 20, 31), (90, 139), "nearest", True),
    "pointwise_packs": call((2, 40, 37, 37), (20, 64), "bicubic", True),
    "pointwise_halving": call((2, 3, 10, 34, 46), (5, 17, 23), "area"),
    "reduce_four_rows_open": call((8, 3, 540, 960), (112, 112), "bicubic", antialias=True),
    "reduce_two_rows_open": call((8, 3, 301, 1201), (150, 333), "bilinear", antialias=True),
    "reduce_three_channels": call((2, 3, 540, 960), (112, 112), "bicubic", True, antialias=True),
    "reduce_one_axis_only": call((2, 3, 40, 960), (90, 100), "bicubic", antialias=True),
    "pooling_small_planes": call((2, 300, 65, 65), (6, 6), "area"),
    "pooling_channel_tiles": call((2, 200, 65, 65), (6, 6), "area", True),
    "pooling_volumes": call((1, 4, 30, 40, 48), (7, 9, 11), "area"),
    "pooling_to_a_mean": call((3, 50, 7, 7), (1, 1), "area"),
    "pooling_in_a_cluster": call((1, 3, 900, 1500), (1, 2), "area"),
    "pooling_a_signal": call((1, 2, 300_001), 2, "area"),
    "pooling_a_partial_pack": call((1, 3, 101, 103), (3, 2), "area"),
    "pooling_interleaved": call((3, 5, 41, 103), (3, 2), "area", True),
    "pooling_interleaved_in_a_cluster": call((1, 3, 301, 155), (1, 2), "area", True),
    "run_means": call((3, 50, 57, 59), (1, 1), "area"),
    "run_means_in_a_cluster": call((1, 3, 900, 1500), (1, 1), "area"),
    "run_means_of_parts_of_signals": call((2, 3, 20_005), 5, "area"),
    "run_means_interleaved": call((4, 3, 301, 155), (1, 1), "area", True),
    "run_means_of_many_channels": call((2, 21, 5, 33, 35), (1, 1, 1), "area", True),
    "small_windows": call((2, 3, 65, 67), (49, 50), "area"),
    "small_windows_of_three_channels": call((2, 3, 65, 67), (49, 33), "area", True),
    "small_windows_of_packs": call((2, 24, 65, 67), (23, 50), "area", True),
    "small_windows_of_signals": call((2, 3, 1001), 170, "area"),
    "tiled_signals": call((2, 100, 1001), 8008, "nearest"),
    "huge_filter": call((1, 3, 700, 1300), (2, 3), "bicubic", True, antialias=True),
}


@pytest.mark.parametrize("name", PATHS)
def test_each_kernel(launch, dtype, name):
    x, arguments = PATHS[name].make_input(dtype, launch.device), PATHS[name].arguments
    y = launch(ops.interpolate, x, **arguments)
    assert_equals_pytorch(y, x, arguments)
    assert (y.movedim(1, -1) if PATHS[name].channels_last else y).is_contiguous()
    assert torch.equal(y, ops.interpolate(x, **arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [1, 2, 3, 7, 31])
def test_a_mean_counts_both_ends_of_unaligned_runs(dtype, channels):
    """The other pixels are 0, or they would hide a missing element."""
    for offset in range(8):
        x = Call((3, channels, 1, 5003), {}, True, offset).make_input(dtype, "cuda")
        x.abs_().mul_(100)[..., 9:-9] = 0
        arguments = {"size": (1, 1), "mode": "area"}
        assert_equals_pytorch(ops.interpolate(x, **arguments), x, arguments)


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


@pytest.mark.parametrize("name", ["tiled_packs", "pointwise_signals", "reduce_four_rows_open"])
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


COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
onnx_version = Version(onnx.__version__)
# Before onnx 1.24, its reference and its cases gave these another meaning than runtimes do.
MISDEFINED = ["pytorch_half_pixel", "align_corners"] if onnx_version < Version("1.24") else []


def node(x, **attributes):
    return torch.ops.opgraft.interpolate(x, **attributes)


def with_library(path):
    return plain_session(path, ops.interpolate.library_path)


def lowered(path):
    model = ir.load(path)
    assert lower(model)
    ir.save(model, target := path.with_name("lowered.onnx"))
    return plain_session(target)


def export_dynamic(function, args, path, dynamo=True):
    if dynamo:
        shapes = tuple(dict.fromkeys((0, *range(2, x.dim())), Dim.DYNAMIC) for x in args)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*need different bodies")
            opgraft.export(Lambda(function), args, path, (shapes,))
        return
    names = [f"x{index}" for index in range(len(args))]
    axes = {name: [0, *range(2, x.dim())] for name, x in zip(names, args, strict=True)}
    torch.onnx.export(
        Lambda(function), args, path, input_names=names, dynamic_axes=axes, dynamo=False
    )


exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


@pytest.mark.slow
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_random_calls_with_the_library_and_lowered(tmp_path, axes):
    calls = [each.arguments for each in random_calls(150, 2, 3000) if len(each.shape) == axes + 2]
    # Factors that Resize can take, and some that leave a small image's size round.
    filters = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[axes]
    calls = [each for each in calls if min(each.get("scale_factor", [1])) > 0.2][:30] + [
        {"scale_factor": factor, "mode": mode}
        for factor in (0.5, 1.1, 1.5, 2.0, 2.1)
        for mode in ("nearest", "nearest-exact", *filters)
    ]
    path = tmp_path / "model.onnx"
    example = torch.randn(2, 2, *(13, 12, 11)[:axes])
    export_dynamic(lambda x: [ops.interpolate(x, **each) for each in calls], (example,), path)

    for session in (with_library(path), lowered(path)):
        for shape in [(1, 2, 5, 11, 6), (3, 2, 23, 14, 9)]:
            x = torch.randn(shape[: axes + 2])
            for y, arguments in zip(run_session(session, x), calls, strict=True):
                assert_equals_pytorch(y, x, arguments)


@exporters
@pytest.mark.parametrize(
    "arguments", [{"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}]
)
def test_a_size_known_only_at_run_time(tmp_path, arguments, dynamo):
    def resize_like(x, other):
        return ops.interpolate(x, (other.shape[2], 2 * other.shape[3]), **arguments)

    path = tmp_path / "model.onnx"
    export_dynamic(resize_like, (torch.randn(2, 3, 8, 9), torch.randn(2, 1, 5, 6)), path, dynamo)
    [custom] = [each for each in onnx.load(path).graph.node if each.domain == "opgraft"]
    assert len(custom.input) == 2

    x, other = torch.randn(3, 3, 37, 37), torch.randn(3, 1, 16, 37)
    for session in (with_library(path), plain_session(path) if dynamo else lowered(path)):
        assert_equals_pytorch(run_session(session, x, other), x, {"size": (16, 74), **arguments})


@exporters
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_factor_that_float32_would_round(tmp_path, mode, dynamo):
    arguments = {"scale_factor": (1.0, 224 / 706), "mode": mode}
    path = tmp_path / "model.onnx"
    export_dynamic(
        lambda x: ops.interpolate(x, **arguments), (torch.randn(2, 3, 4, 50),), path, dynamo
    )
    x = torch.randn(1, 3, 5, 706)
    for session in (with_library(path), lowered(path)):
        y = run_session(session, x)
        assert y.shape[-1] == 224
        assert_equals_pytorch(y, x, arguments)


def test_a_half_model_runs_without_the_library(tmp_path):
    arguments = {"size": (16, 74), "mode": "bicubic", "antialias": True}
    x, path = torch.randn(2, 2, 37, 37).half(), tmp_path / "model.onnx"
    opgraft.export(Lambda(lambda x: ops.interpolate(x, **arguments)), x, path)
    assert_equals_pytorch(run_session(plain_session(path), x), x, arguments)


@pytest.mark.gpu
def test_random_calls_through_the_plugin_interface(dtype):
    for each in random_calls(60, 3):
        # TensorRT's 16-bit channels-last formats are dense only for multiples of 8 channels.
        channels_last = each.channels_last and (dtype == torch.float32 or each.shape[1] % 8 == 0)
        x = Call(each.shape, {}, channels_last).make_input(dtype, "cuda")
        plugin = HostedOp(ops.interpolate, [(x,)], each.arguments, channels_last=channels_last)
        assert_equals_pytorch(plugin(x), x, each.arguments)


@pytest.mark.gpu
def test_one_plugin_serves_a_range_of_sizes():
    def example(length, size):
        return Call((2, 3, length, length + 2), {}).make_input(device="cuda"), [size, size + 1]

    arguments = {"mode": "bicubic", "antialias": True}
    plugin = HostedOp(ops.interpolate, [example(4, 3), example(90, 120)], arguments)
    for x, sizes in (example(90, 120), example(4, 3), example(77, 16), example(90, 120)):
        assert_equals_pytorch(plugin(x, sizes), x, {"size": sizes, **arguments})


def test_a_plugin_refuses_a_factor_that_no_ratio_reproduces():
    if "cuda" not in ops.interpolate.schema.devices:
        pytest.skip("a plugin needs a library built with nvcc")

    def build(widths):
        examples = [(torch.empty(1, 1, width),) for width in widths]
        return HostedOp(ops.interpolate, examples, {"scale_factor": [0.7]})

    build([2, 80])
    with pytest.raises(opgraft.Error, match="size"):
        build([2, 4096])  # 0.7 takes 10 to 7, but 90 to 62.


def onnx_resize(x, scale_factor=(), size=(), **attributes):
    """By ONNX's reference implementation."""
    inputs = ["x", "", "target"] if scale_factor else ["x", "", "", "target"]
    target = np.float32([1, 1, *scale_factor]) if scale_factor else np.int64([*x.shape[:2], *size])
    evaluator = ReferenceEvaluator(onnx.helper.make_node("Resize", inputs, ["y"], **attributes))
    return torch.from_numpy(evaluator.run(None, {"x": x.numpy(), "target": target})[0])


def random_resize(draw, mode, coordinates):
    lengths = [draw.choice([1, 2, 5, 16, 37]) for _ in range(draw.choice([1, 2, 2, 3]))]
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attributes["nearest_mode"] = draw.choice(ROUNDINGS)
    else:
        attributes |= {name: draw.random() < 0.5 for name in ("antialias", "exclude_outside")}
        attributes["cubic_coeff_a"] = draw.choice([-0.75, -0.5])
    if draw.random() < 0.5:
        attributes["scale_factor"] = [float(np.float32(draw.uniform(1.01 / n, 3))) for n in lengths]
    else:
        # With ratios that are not exact in binary, the reference's rounding would settle ties.
        ratios = [0.5, 1, 2, 4] if mode == "nearest" else [0.03, 0.3, 0.7, 1, 1.9]
        attributes["size"] = [max(1, int(n * draw.choice(ratios))) for n in lengths]
    return torch.randn(2, 3, *lengths), attributes


@pytest.mark.skipif(
    onnx_version < Version("1.22"), reason="older references take minutes for one Resize"
)
@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_attributes_mean_what_onnx_says(device, mode, coordinates):
    if coordinates in MISDEFINED:
        pytest.skip("needs onnx 1.24")
    draw = random.Random(mode + coordinates)
    for _ in range(40):
        x, attributes = random_resize(draw, mode, coordinates)
        y = node(x.to(device), **attributes).cpu()
        expected = onnx_resize(x.double(), **attributes).float()
        # That reference computes its cubic weights in float32. Ours, in float64, sets the bound.
        torch.testing.assert_close(y, expected, rtol=0, atol=2e-5, msg=f"{x.shape} {attributes}")
        assert_matches_oracle(ops.interpolate, y, x, **attributes)


def test_nearest_ties_fall_as_in_exact_arithmetic(device):
    for length, out in itertools.product([3, 7, 10, 49], [6, 21, 30, 98]):
        x = torch.arange(length, dtype=torch.float32, device=device).view(1, 1, -1)
        y = node(x, size=[out], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        assert y.flatten().tolist() == [i * length // out for i in range(out)]


def test_onnxs_own_cases(device):
    from onnx.backend.test.case import node as cases
    from onnx.backend.test.case.node import resize  # noqa: F401  Importing it makes the cases.

    checked = 0
    for case in (each for each in cases._NodeTestCases if each.name.startswith("test_resize")):
        [resize_node] = case.model.graph.node
        attributes = {"coordinate_transformation_mode": "half_pixel"}
        for each in resize_node.attribute:
            value = onnx.helper.get_attribute_value(each)
            attributes[each.name] = value.decode() if isinstance(value, bytes) else value
        left_out = ["tf_crop_and_resize", *MISDEFINED]
        if (
            attributes["coordinate_transformation_mode"] in left_out
            or "keep_aspect_ratio_policy" in attributes
        ):
            continue
        [((x, target), (expected,))] = case.data_sets
        by_axis = dict(zip(attributes.pop("axes", range(4)), target.tolist(), strict=True))
        attributes["size" if target.dtype == np.int64 else "scale_factor"] = [
            by_axis[2],
            by_axis[3],
        ]
        y = node(torch.tensor(x, device=device), **attributes)
        np.testing.assert_allclose(y.cpu(), expected, rtol=1e-5, err_msg=case.name)
        checked += 1
    assert checked >= (24 if MISDEFINED else 30)


def test_resize_attributes_lower_to_one_resize(tmp_path):
    attributes = {
        "scale_factor": [0.625, 1.75],
        "mode": "cubic",
        "coordinate_transformation_mode": "asymmetric",
        "cubic_coeff_a": -0.5,
        "exclude_outside": True,
    }
    x, path = torch.randn(2, 3, 13, 11), tmp_path / "model.onnx"
    opgraft.export(Lambda(lambda x: node(x, **attributes)), x, path)
    [body] = onnx.load(path).functions
    assert [each.op_type for each in body.node if each.op_type != "Constant"] == ["Resize"]
    torch.testing.assert_close(run_session(plain_session(path), x), node(x, **attributes))


@pytest.mark.parametrize(
    "attributes",
    [
        {"nearest_mode": "ceil"},
        {"mode": "area", "coordinate_transformation_mode": "half_pixel"},
        {"mode": "linear", "align_corners": True, "coordinate_transformation_mode": "asymmetric"},
    ],
)
def test_the_two_conventions_do_not_mix(attributes):
    with pytest.raises(opgraft.Error, match="coordinate_transformation_mode"):
        node(torch.ones(1, 1, 4), size=[2], **attributes)


class Dinov2(torch.nn.Module):
    """Halves an image, antialiased, and fits the position embedding to what is left."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, image):
        embeddings = self.model.embeddings
        pixels = ops.interpolate(image, scale_factor=0.5, mode="bicubic", antialias=True)
        patches = embeddings.patch_embeddings.projection(pixels)
        table = embeddings.position_embeddings
        square = table[:, 1:].unflatten(1, (37, 37)).permute(0, 3, 1, 2)
        patches = patches + ops.interpolate(square, size=patches.shape[2:], mode="bicubic")
        tokens = torch.cat([embeddings.cls_token + table[:, :1], patches.flatten(2).mT], dim=1)
        return self.model.layernorm(self.model.encoder(tokens).last_hidden_state)


@pytest.mark.slow
def test_pretrained_dinov2_exports_once_for_all_image_sizes(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    except OSError:
        pytest.skip("needs facebook/dinov2-small from the model hub")
    path, sides = tmp_path / "dinov2.onnx", {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    with pytest.warns(UserWarning, match="different bodies"):
        opgraft.export(Dinov2(model), torch.randn(1, 3, 224, 280), path, (sides,))
    assert sum(each.op_type == "interpolate" for each in onnx.load(path).graph.node) == 2

    sessions = (with_library(path), lowered(path))
    for size in [(448, 448), (168, 336), (301, 257)]:
        image = torch.randn(1, 3, *size)
        with torch.no_grad():
            pixels = functional.interpolate(image, scale_factor=0.5, mode="bicubic", antialias=True)
            expected = model(pixels).last_hidden_state
        for session in sessions:
            assert (run_session(session, image) - expected).norm() < 1e-4 * expected.norm()


def resize_graph(attributes="", inputs="x,, scales", scales="1, 1, 2, 2", x="float[n, 2, h, w]"):
    return f"""g ({x} x, float[4] given) => ({x.partition("[")[0]}[?, ?, ?, ?] y)
        <float[4] scales = {{{scales}}}> {{ y = Resize{attributes}({inputs}) }}"""


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        (resize_graph(inputs="x,, given"), "its scales are known only at run time"),
        (
            resize_graph(scales="1, 1, 1, 0.7"),
            "runtimes differ on the size that its scale 0.7 gives",
        ),
        (resize_graph(x="uint8[n, 2, h, w]"), "x must be float32, float16 or bfloat16, got uint8"),
        (resize_graph('<mode = "lanczos">'), "got 'lanczos'"),
        (resize_graph("<mode = 1>"), "its mode must be str"),
        (resize_graph(scales="2, 2, 2, 2"), "it resizes more than three axes"),
    ],
)
def test_a_form_that_is_not_reproduced_stays(cli, tmp_path, graph, why):
    assert_node_stays(cli, tmp_path, graph, why)


@pytest.mark.slow
def test_resizes_along_any_axes_equal_onnxs_reference(cli, tmp_path):
    draw = random.Random(0)
    for _ in range(40):
        shape = [draw.randint(2, 5) for _ in range(draw.randint(1, 4))]
        axes = draw.sample(range(len(shape)), draw.randint(1, min(3, len(shape))))
        by_size = draw.random() < 0.5
        target = [draw.choice([2, 4, 8] if by_size else [0.5, 2.0, 1.5]) for _ in axes]
        graph = f"""g (float{shape} x) => (float[{",".join("?" * len(shape))}] y)
            <{"int64" if by_size else "float"}[{len(axes)}] to = {{{str(target)[1:-1]}}}> {{
            y = Resize<mode = "{draw.choice(["linear", "cubic"])}", axes = {axes},
                       antialias = {draw.randint(0, 1)}>(x,,{"," * by_size} to) }}"""
        path, x = text_model(tmp_path / "m.onnx", graph), torch.randn(shape)
        [expected] = ReferenceEvaluator(onnx.load(path)).run(None, {"x": x.numpy()})
        cli("graft", path, "-o", path, "--ops", "interpolate")
        assert "Resize" not in op_types(path), graph
        # ONNX Runtime would move the Transposes, and then refuse the cubic Resize it has made.
        for session in (opgraft.session(path), plain_session(path, optimized=False)):
            np.testing.assert_allclose(run_session(session, x), expected, atol=2e-5, err_msg=graph)


@pytest.mark.parametrize("opset", [10, 11, 13, 18])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_exported_resizes_with_dynamic_sizes(cli, tmp_path, opset, mode):
    class Model(torch.nn.Module):
        def forward(self, x):
            x = torch.nn.functional.interpolate(x, scale_factor=2, mode=mode)
            size = (x.shape[2] + 3, 7)
            return x if opset == 10 else torch.nn.functional.interpolate(x, size, mode="bicubic")

    path, names = tmp_path / "m.onnx", {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}
    torch.onnx.export(
        Model(), torch.ones(1, 2, 4, 4), path, opset_version=opset, dynamo=False, **names
    )
    x = torch.randn(3, 2, 5, 9)
    expected = run_session(plain_session(path), x)
    cli("graft", path, "-o", path, "--ops", "interpolate")
    assert "Resize" not in op_types(path)
    session = plain_session(path, ops.interpolate.library_path)
    torch.testing.assert_close(run_session(session, x), expected)


def bicubic(aligned):
    return lambda x: functional.interpolate(x, None, (1.7, 0.6), "bicubic", aligned)


# The domain and type, the opset, the attributes, and what the node means.
FOREIGN_NODES = [
    ("mmdeploy::TRTBicubicInterpolate", 11, {"scale_factor": [1.7, 0.6]}, bicubic(True)),
    (
        "mmdeploy::TRTBicubicInterpolate",
        17,
        {"scale_factor": [1.7, 0.6], "align_corners": 0},
        bicubic(False),
    ),
]


@fp32_and_fp16
@pytest.mark.parametrize(("name", "opset", "attributes", "meaning"), FOREIGN_NODES)
def test_other_projects_nodes(cli, tmp_path, name, opset, attributes, meaning, dtype):
    assert_foreign_node_equals(meaning, cli, tmp_path, name, opset, attributes, dtype, inputs=1)


def test_a_malformed_node_stays(cli, tmp_path):
    why = "its scale_factor must be two numbers"
    assert_foreign_node_stays(cli, tmp_path, "mmdeploy::TRTBicubicInterpolate", {}, 1, why)
