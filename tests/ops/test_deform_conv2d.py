"""deform_conv2d: its kernels against torchvision in float64, and the nodes that it replaces."""

import math
import random

import onnx
import pytest
import torch
import torchvision
from support import (
    Lambda,
    assert_as_exact_as,
    assert_matches_oracle,
    channels_last,
    graft_and_run,
    op_types,
    run_session,
    run_under_isa,
    unaligned,
)
from torch.export import Dim

import opgraft
from opgraft import _core, ops
from opgraft.base.accuracy import relative_error
from opgraft.pytorch.hosted import HostedOp

TENSORS = ("input", "offset", "weight", "bias", "mask")


def problem(shape, outputs, kernel=(3, 3), groups=1, offset_groups=1, to=(), **geometry):
    """The keywords of a call."""
    geometry = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), **geometry}
    axes = zip(shape[2:], kernel, *geometry.values(), strict=True)
    extents = [(size + 2 * p - d * (k - 1) - 1) // s + 1 for size, k, s, p, d in axes]
    taps = offset_groups * math.prod(kernel)
    tensors = (
        torch.randn(shape),
        2 * torch.randn(shape[0], 2 * taps, *extents),
        torch.randn(outputs, shape[1] // groups, *kernel),
        torch.randn(outputs),
        torch.rand(shape[0], taps, *extents),
    )
    return {name: x.to(*to) for name, x in zip(TENSORS, tensors, strict=True)} | geometry


def check(y, call):
    assert y.dtype == call["input"].dtype
    assert_as_exact_as(torchvision.ops.deform_conv2d, y, **call)


def check_random_problems(device, count):
    choice = random.Random(0).choice
    for _ in range(count):
        groups, offset_groups = choice([(1, 1), (1, 1), (2, 1), (1, 2), (3, 2), (1, 9), (4, 4)])
        channels = math.lcm(groups, offset_groups) * choice([1, 3, 4, 8, 8, 16, 24, 72])
        dtype = choice([torch.float32, torch.float16, torch.bfloat16])
        call = problem(
            (choice([1, 3]), channels, choice([7, 9, 20]), choice([7, 17, 23])),
            groups * choice([1, 5, 16, 33, 70]),
            (choice([1, 2, 3]), choice([1, 3, 4])),
            groups,
            offset_groups,
            (device, dtype),
            stride=(choice([1, 2]), choice([1, 3])),
            padding=(choice([0, 1]), choice([0, 2])),
            dilation=(choice([1, 3]), choice([1, 2])),
        )
        call["input"] = choice([call["input"], channels_last(call["input"])])
        call["offset"] = choice([call["offset"], call["offset"].float()])
        for name in TENSORS:
            call[name] = choice([call[name], call[name], unaligned(call[name])])
        for name in ("bias", "mask"):
            call[name] = choice([call[name], None])
        check(ops.deform_conv2d(**call), call)


def test_random_problems(device):
    check_random_problems(device, 300 if device == "cuda" else 100)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_problems, "cpu", 25)


@pytest.mark.parametrize(
    ("groups", "channels", "outputs", "offset_groups"),
    [(150, 1, 1, 1), (70, 1, 3, 7), (26, 5, 9, 10), (3, 32, 2, 2), (2, 70, 1, 1)],
)
def test_narrow_groups(device, dtype, groups, channels, outputs, offset_groups):
    """Several groups share a panel of the CPU kernel, and the offset groups cut across both."""
    shape = (2, groups * channels, 7, 9)
    call = problem(shape, groups * outputs, (3, 4), groups, offset_groups, (device, dtype))
    check(ops.deform_conv2d(**call), call)


@pytest.mark.parametrize("kernel", [(7, 7), (32, 32), (33, 32)])
def test_large_filters(device, dtype, kernel):
    call = problem((1, 80, 33, 34), 16, kernel, to=(device, dtype))
    check(ops.deform_conv2d(**call), call)


# Between them they take every tile of the CUDA kernels, with and without split-K.
LARGE = {
    "few_sites": ((1, 512, 15, 17), 520, {}),
    "64_outputs": ((1, 64, 127, 129), 64, {}),
    "50_outputs": ((1, 72, 89, 93), 50, {"offset_groups": 9}),
    "128_outputs": ((2, 128, 89, 93), 120, {"offset_groups": 2}),
    "160_outputs": ((2, 136, 61, 101), 160, {}),
    "193_outputs": ((2, 72, 61, 101), 193, {}),
    "256_outputs": ((2, 136, 61, 101), 250, {}),
    "256_outputs_in_offset_groups": ((2, 64, 61, 101), 256, {"offset_groups": 8}),
    "200_outputs_a_group": ((1, 96, 61, 101), 400, {"groups": 2}),
    "grouped": ((2, 256, 45, 47), 256, {"groups": 2, "offset_groups": 4}),
    "split_within_the_last_channels": ((1, 152, 7, 9), 70, {}),
    "split_with_5_outputs": ((2, 256, 5, 6), 5, {"offset_groups": 4}),
    "split_wide": ((1, 768, 33, 35), 300, {}),
    "explicit": ((2, 520, 7, 8), 250, {"offset_groups": 5}),
    "explicit_in_groups": ((1, 656, 9, 15), 760, {"groups": 2, "offset_groups": 41}),
    "explicit_with_large_tiles": ((3, 200, 13, 14), 650, {}),
    "explicit_unsplit": ((1, 368, 3, 5), 2864, {"kernel": (1, 1), "padding": (0, 0)}),
    "explicit_unsplit_large": ((1, 240, 3, 5), 4400, {"kernel": (1, 1), "padding": (0, 0)}),
    "explicit_with_36_taps": ((1, 176, 9, 12), 176, {"kernel": (6, 6)}),
    "in_registers": ((2, 16, 101, 93), 13, {}),
    "in_registers_with_a_partial_slice": ((1, 24, 101, 93), 30, {"offset_groups": 3}),
    "in_registers_in_groups": ((1, 80, 45, 47), 100, {"groups": 2, "offset_groups": 5}),
    "in_registers_and_split": ((1, 40, 9, 11), 20, {}),
    "rgb": ((2, 3, 101, 93), 50, {}),
    "rgb_to_many": ((1, 3, 101, 93), 270, {}),
    "rgb_to_few": ((2, 3, 141, 133), 14, {}),
    "four_channels": ((1, 4, 191, 187), 28, {"offset_groups": 2}),
    "small_groups": ((1, 60, 45, 47), 160, {"groups": 20, "offset_groups": 6}),
    "small_offset_groups": ((1, 48, 101, 93), 24, {"offset_groups": 12}),
    "split_small_offset_groups": ((1, 180, 9, 11), 140, {"offset_groups": 10}),
    "depthwise": ((1, 40, 45, 47), 40, {"groups": 40, "offset_groups": 5}),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_problems(launch, dtype, name):
    if launch.device == "cpu" and (dtype, name) != (torch.float32, "few_sites"):
        pytest.skip("these sizes matter to the CUDA kernels only")
    shape, outputs, options = LARGE[name]
    call = problem(shape, outputs, to=(launch.device, dtype), **options)
    y = launch(ops.deform_conv2d, **call)
    check(y, call)
    assert torch.equal(y, ops.deform_conv2d(**call | {"input": channels_last(call["input"])}))


@pytest.mark.gpu
def test_random_deep_layers(dtype):
    """They have over a million weights, and about as many output pixels as output channels."""
    choice = random.Random(0).choice
    for _ in range(8):
        shape = (choice([1, 2, 3]), choice([392, 448, 560]), choice([3, 8, 11]), choice([4, 9, 12]))
        options = {"offset_groups": choice([1, 7]), "stride": (1, choice([1, 2]))}
        call = problem(shape, choice([319, 320, 528]), to=("cuda", dtype), **options)
        call["input"] = choice([call["input"], channels_last(call["input"])])
        for name in TENSORS:
            call[name] = choice([call[name]] * 3 + [unaligned(call[name])])
        check(ops.deform_conv2d(**call), call)


def require_hopper():
    architectures = opgraft.load(opgraft.library_path()).table.cuda_architectures
    if torch.cuda.get_device_capability() != (9, 0) or 90 not in architectures:
        pytest.skip("needs Hopper, and a build for it")


def result_and_kernel(call):
    """Gives the name of the kernel that multiplies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        y = ops.deform_conv2d(**call).cpu()
    return y, next(x.name for x in profile.events() if "multiply_" in x.name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LARGE if name.startswith("explicit")])
def test_hopper_takes_the_explicit_gemm_for_the_problems_named_after_it(name):
    require_hopper()
    shape, outputs, options = LARGE[name]
    _, kernel = result_and_kernel(problem(shape, outputs, to=("cuda", torch.float16), **options))
    assert "multiply_columns" in kernel


@pytest.mark.gpu
def test_hopper_has_its_own_tile_and_a_build_without_it_agrees(cli, tmp_path):
    require_hopper()
    installed = opgraft.library_path()
    call = problem(*LARGE["256_outputs"][:2], to=("cuda", torch.float16))
    ours, kernel = result_and_kernel(call)
    assert "WarpgroupTile" in kernel
    assert cli("build", "--ops", "deform_conv2d", "--arch", 80, "-o", tmp_path / "lib80.so")[0] == 0
    try:
        opgraft.load(tmp_path / "lib80.so")
        theirs, kernel = result_and_kernel(call)
    finally:
        opgraft.load(installed)
    assert "Tile<256" in kernel.replace("(int)", "")
    assert torch.equal(ours, theirs)


@pytest.mark.gpu
def test_tf32_only_where_it_is_allowed():
    call = problem((1, 64, 40, 40), 64, to=["cuda"])
    exact, fast = (ops.deform_conv2d(**call, allow_tf32=each).cpu() for each in (False, True))
    assert 1e-5 < relative_error(fast, exact) < 1e-3


@pytest.mark.parametrize("channels", [3, 24])
def test_wild_offsets_sample_zeros(device, channels):
    call = problem((1, channels, 19, 21), 16, to=[device])
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 7e7], device=device)
    choices = torch.randint(30, call["offset"].shape, device=device)
    y = ops.deform_conv2d(
        **call | {"offset": call["offset"].where(choices >= 6, wild[choices % 6])}
    )
    check(y, call | {"offset": call["offset"].where(choices >= 6, 999)})


@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 24, 19, 21), 16), ((1, 6, 19, 21), 16), ((1, 456, 15, 17), 260)]
)
def test_a_nan_reaches_only_the_outputs_that_tap_it(device, dtype, shape, outputs):
    call = problem(shape, outputs, to=(device, dtype))
    call["input"][0, 0, 0, 0] = math.nan
    y = ops.deform_conv2d(**call)
    assert 0 < y.isnan().float().mean() < 0.2
    assert_matches_oracle(ops.deform_conv2d, y, *map(call.get, TENSORS), padding=[1, 1])


def test_four_paddings(device):
    call = problem((1, 8, 11, 12), 8, to=[device], padding=(0, 0))
    inner = call["input"][..., 1:-3, 2:].clone()
    call["input"] = torch.nn.functional.pad(inner, (2, 0, 1, 3))
    check(ops.deform_conv2d(**call | {"input": inner, "padding": (1, 2, 3, 0)}), call)


@pytest.mark.parametrize(("images", "outputs"), [(0, 4), (2, 0)])
def test_empty_outputs(device, images, outputs):
    y = ops.deform_conv2d(**problem((images, 4, 5, 6), outputs, to=[device]))
    assert y.shape == (images, outputs, 5, 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": (2, 17, 5, 6)}, "offset must be"),
        ({"offset": (2, 54, 5, 6)}, "groups divide C"),
        ({"weight": (6, 3, 3, 3)}, "weight must be"),
        ({"weight": (6, 4, 9, 3)}, "kernel must fit"),
        ({"mask": (2, 18, 5, 6)}, "mask must have"),
        ({"bias": (5,)}, "bias must be"),
        ({"stride": (0, 1)}, "stride must be"),
        ({"dilation": (1, 1, 1)}, "dilation must be"),
        ({"padding": (-1, 1)}, "padding must be"),
        ({"input": (2, 4, 2**24, 6)}, "16,000,000"),
    ],
)
def test_refusals(change, message):
    made = {k: torch.empty(x, device="meta") if k in TENSORS else x for k, x in change.items()}
    with pytest.raises(RuntimeError, match=message):
        ops.deform_conv2d(**problem((2, 4, 5, 6), 6, to=["meta"]) | made)


@pytest.mark.parametrize("shape", [(1, 2, 3, 3), (1, 8, 3, 3), (1, 64, 4, 4), (2, 64, 90, 90)])
def test_the_workspace_is_at_most_twice_the_input_plus_the_weights(shape):
    tensors = list(map(problem(shape, 17, to=["meta"]).get, TENSORS))
    kernel = _core.Kernel(ops.deform_conv2d.schema, {"padding": [1, 1]}, False)
    plan = kernel.plan([(0, onnx.TensorProto.FLOAT, x.shape, False) for x in tensors])
    assert plan.workspace_size <= 2 * tensors[0].nbytes + tensors[2].nbytes


@pytest.mark.slow
def test_opcheck_and_gradients(device):
    call = problem((2, 4, 5, 6), 6, groups=2, offset_groups=2, to=[device])
    wanted = [call[name].requires_grad_() for name in TENSORS]
    torch.library.opcheck(torch.ops.opgraft.deform_conv2d.default, wanted, {"padding": [1, 1]})
    results = (each(**call) for each in (ops.deform_conv2d, torchvision.ops.deform_conv2d))
    grads = [torch.autograd.grad(y.square().sum(), wanted) for y in results]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("names", [TENSORS, TENSORS[:3], (*TENSORS[:3], "mask")], ids=len)
def test_one_node_for_any_size(cli, tmp_path, dynamo, names):
    geometry = {"stride": (1, 2), "padding": (2, 1), "dilation": (2, 1)}

    def inputs(shape):
        return tuple(map(problem(shape, 6, (3, 2), 2, 2, **geometry).get, names))

    def call(tensors):
        return dict(zip(names, tensors, strict=True)) | geometry

    axes = {name: [0, 2, 3] if name in ("input", "offset", "mask") else [] for name in names}
    shapes = (tuple(dict.fromkeys(each, Dim.DYNAMIC) for each in axes.values()),)
    torch.onnx.export(
        Lambda(lambda *tensors: ops.deform_conv2d(**call(tensors))),
        inputs((2, 4, 8, 8)),
        path := tmp_path / "m.onnx",
        input_names=list(names),
        opset_version=18,
        dynamo=dynamo,
        **({"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}),
    )
    assert [each for each in op_types(path) if each != "Constant"] == ["deform_conv2d"]
    args = inputs((3, 4, 9, 11))
    check(found := run_session(opgraft.session(path), *args), call(args))
    cli("lower", path, "-o", path)
    assert relative_error(run_session(opgraft.session(path), *args), found) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_each_image_through_the_plugin_interface_equals_its_solo_run(dtype, is_channels_last):
    calls = [problem((n, 16, 9, 11), 24, to=("cuda", dtype)) for n in (1, 2, 33, 64)]
    examples = [list(map(call.get, TENSORS)) for call in calls]
    plugin = HostedOp(
        ops.deform_conv2d, examples, {"padding": [1, 1]}, channels_last=is_channels_last
    )
    for call, (x, offset, weight, bias, mask) in zip(calls, examples, strict=True):
        check(y := plugin(x, offset, weight, bias, mask), call)
        # How the sums are split depends on the size of the batch, and so do their last bits.
        solo = plugin(x[-1:], offset[-1:], weight, bias, mask[-1:]).double().cpu()
        assert opgraft.relative_error(solo, y[-1:].double().cpu()) < 4 * torch.finfo(dtype).eps


def convolution_inputs(extents):
    shapes = [(2, 4, 7, 9), (2, 18, *extents), (2, 9, *extents), (6, 4, 3, 3), (6,)]
    return list(map(torch.randn, shapes))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("op_type", "domain"), [("MMCVModulatedDeformConv2d", "mmcv"), ("ModulatedDeformConv2d", "TRT")]
)
def test_modulated_convolutions(cli, tmp_path, op_type, domain, has_bias):
    x, offset, mask, weight, *bias = tensors = convolution_inputs((4, 9))[: 4 + has_bias]
    sizes = {"stride": [2, 1], "padding": [1, 1], "dilation": [1, 1]}
    y, why = graft_and_run(cli, tmp_path / "m.onnx", op_type, domain, tensors, **sizes)
    assert_as_exact_as(
        torchvision.ops.deform_conv2d, y, x, offset, weight, *bias, mask=mask, **sizes
    )
    assert "its stride is read height first" in why


def test_mmdeploys_plain_convolution(cli, tmp_path):
    x, offset, _, weight, _ = convolution_inputs((9, 7))
    node = (tmp_path / "m.onnx", "MMCVDeformConv2d", "mmdeploy", [x, offset, weight])
    y, _ = graft_and_run(cli, *node, padding=[2, 2, 0, 0])
    assert_as_exact_as(torchvision.ops.deform_conv2d, y, x, offset, weight, padding=(2, 0))


def test_torchvisions_convolution_and_its_node_without_attributes(tmp_path):
    layer = torchvision.ops.DeformConv2d(4, 6, 3).eval()
    x, offset, mask, *_ = convolution_inputs((5, 7))
    opgraft.export(layer, (x, offset, mask), path := tmp_path / "m.onnx", graft=True)
    assert op_types(path) == ["deform_conv2d"]
    for name in ("stride", "padding", "dilation", "allow_tf32"):
        model = onnx.load(path)
        attributes = model.graph.node[0].attribute
        attributes.remove(next(each for each in attributes if each.name == name))
        onnx.save(model, changed := tmp_path / f"{name}.onnx")
        y = run_session(opgraft.session(changed), x, offset, mask)
        torch.testing.assert_close(y, layer(x, offset, mask))
