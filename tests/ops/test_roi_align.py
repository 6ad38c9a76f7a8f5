"""The three kinds of RoIAlign against torchvision and their references, and the nodes replaced."""

import math
import random

import pytest
import torch
import torchvision
from support import (
    Lambda,
    assert_as_exact_as,
    assert_matches_oracle,
    channels_last,
    graft_and_run,
    run_session,
    run_under_isa,
    unaligned,
)

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error
from opgraft.pytorch.hosted import HostedOp

MODES = ["avg", "max", "max_onnx"]


def boxes(count, images, reach=24.0, rotated=False):
    """Some are tiny, and some leave the map."""
    centres, sizes = (1.2 * torch.rand(count, 2) - 0.1) * reach, reach * torch.rand(count, 2) ** 2
    numbers = (
        [centres, sizes, 4 * torch.randn(count, 1)]
        if rotated
        else [centres - sizes / 2, centres + sizes / 2]
    )
    return torch.cat([torch.randint(images, (count, 1)), *numbers], 1)


def random_call(choice, device, op, dtype=None):
    dtype = dtype or choice([torch.float32, torch.float16, torch.bfloat16])
    images, channels = choice([1, 3]), choice([1, 7, 8, 32, 40, 72, 128])
    layout = choice([torch.clone, channels_last, unaligned, lambda x: unaligned(channels_last(x))])
    maps = [
        layout(
            torch.randn(images, channels, size + 1, choice([1, size, 2 * size])).to(device, dtype)
        )
        for size in (12, 6, 3)
    ]
    rois = boxes(choice([3, 40]), images, rotated=op is ops.roi_align_rotated)
    rois[0, 1:5] = torch.tensor([0.3, 0.4, 1.7, 5.9])  # So that not all is zero.
    rois = rois.to(device, choice([dtype, torch.float32]))
    attributes = {
        "output_size": [choice([1, 3, 7, 14]), choice([2, 7])],
        "sampling_ratio": choice([-1, 0, 1, 3]),
        "aligned": choice([False, True]),
        "mode": choice(MODES),
    }
    if op is ops.multilevel_roi_align:
        own = {
            "featmap_strides": [2, 4, 8],
            "finest_scale": 3.0,
            "roi_scale_factor": choice([-1.0, 1.5]),
        }
        return [rois, maps], attributes | own
    own = {"clockwise": choice([False, True])} if op is ops.roi_align_rotated else {}
    return [maps[0], rois], attributes | own | {"spatial_scale": 0.5}


def near_an_edge(op, y, inputs, attributes):
    """Replaces each result that jumps within fp32's rounding, as when a sample leaves the map."""
    place = 0 if op is ops.multilevel_roi_align else 1

    def exact(change):
        wide = torch.utils._pytree.tree_map(torch.Tensor.double, inputs)
        wide[place] = wide[place] + change * wide[place].new_tensor(
            [0, 1, 1, 3, 3, 1][: wide[place].shape[1]]
        )
        return op.reference(*wide, **attributes)

    jumps = (exact(1e-5) - exact(-1e-5)).flatten(1).abs().amax(1) > 1e-2
    return torch.where(jumps.view(-1, 1, 1, 1), exact(0).to(y.dtype), y)


def check_random_problems(device, count):
    choice = random.Random(0).choice
    for op in [ops.roi_align, ops.roi_align_rotated, ops.multilevel_roi_align] * count:
        inputs, attributes = random_call(choice, device, op)
        y = near_an_edge(op, op(*inputs, **attributes), inputs, attributes)
        assert_matches_oracle(op, y, *inputs, **attributes)


def test_random_problems(device):
    check_random_problems(device, 30)


@pytest.mark.gpu
def test_random_problems_with_many_boxes():
    """The CUDA kernel depends on the size of the call, so the boxes are repeated."""
    choice = random.Random(1).choice
    for op in [ops.roi_align, ops.roi_align_rotated, ops.multilevel_roi_align] * 20:
        inputs, attributes = random_call(choice, "cuda", op)
        few = op(*inputs, **attributes)
        copies = choice([400_000, 2_000_000]) // few.numel() + 1
        many, place = list(inputs), 0 if op is ops.multilevel_roi_align else 1
        many[place] = inputs[place].repeat(copies, 1)
        y = near_an_edge(op, op(*many, **attributes)[-len(few) :], inputs, attributes)
        assert_matches_oracle(op, y, *inputs, **attributes)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_problems, "cpu", 6)


@pytest.mark.parametrize("sampling_ratio", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_against_torchvision(launch, dtype, sampling_ratio, aligned):
    x = torch.randn(2, 256 if aligned else 72, 51, 67).to(launch.device, dtype)
    arguments = (boxes(101, 2, 250).to(launch.device), (7, 9), 0.25, sampling_ratio, aligned)
    y = launch(ops.roi_align, x, *arguments)
    assert_as_exact_as(torchvision.ops.roi_align, y, x, *arguments)
    torch.testing.assert_close(y, ops.roi_align(channels_last(x), *arguments))


@pytest.mark.parametrize("channels", [1, 3, 64])
@pytest.mark.parametrize("sampling_ratio", [-1, 9])
def test_bins_of_more_pixels_than_a_gpu_block_lists(device, channels, sampling_ratio):
    x = channels_last(torch.randn(1, channels, 90, 90, device=device))
    sides = torch.linspace(20, 95, 16, device=device)[:, None]
    rois = sides * sides.new_tensor([0, 0.01, 0.02, 1, 0.9])
    arguments = (rois, (4, 3), 1.0, sampling_ratio, True)
    assert_as_exact_as(torchvision.ops.roi_align, ops.roi_align(x, *arguments), x, *arguments)


def test_the_two_maxima(device):
    x, rois = (
        torch.ones(1, 1, 4, 4, device=device),
        torch.tensor([[0, 1, 1, 2, 2.0]], device=device),
    )
    assert [ops.roi_align(x, rois, 1, mode=mode).item() for mode in MODES] == [1, 1, 0.25]


def test_a_quarter_turn(device):
    x = torch.randn(1, 2, 12, 12, device=device)
    upright = ops.roi_align(
        x, [x.new_tensor([[3, 2, 9, 10]])], (4, 3), sampling_ratio=2, aligned=True
    )
    rois = x.new_tensor([[0, 6, 6, 8, 6, math.pi / 2]])
    for clockwise, turns in ((False, -1), (True, 1)):
        y = ops.roi_align_rotated(x, rois, (3, 4), sampling_ratio=2, clockwise=clockwise)
        torch.testing.assert_close(y, upright.rot90(turns, (2, 3)))


def test_each_box_takes_its_level(device):
    maps = [
        torch.full((1, 8, 256 >> level, 256 >> level), level + 1.0, device=device)
        for level in range(4)
    ]
    rois = torch.tensor(
        [[0, 8, 8, 8 + side, 8.0 + side] for side in (0, 111, 112, 223, 224, 448, 999)]
    )
    y = ops.multilevel_roi_align(rois.to(device), maps, 1)
    assert y[:, 0].flatten().tolist() == pytest.approx([1, 1, 2, 2, 3, 4, 4])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("op", [ops.roi_align, ops.roi_align_rotated], ids=str)
def test_a_box_with_no_image_or_wild_numbers_gives_zeros(device, op, mode):
    x, rois = (
        torch.rand(2, 32, 9, 9, device=device) + 1,
        boxes(12, 2, 9, op is ops.roi_align_rotated),
    )
    rois[:5, 0] = torch.tensor([-1, 2, 3e9, math.nan, -math.inf])
    rois[5:8, 3], rois[8, 1:5] = (
        torch.tensor([math.nan, math.inf, -math.inf]),
        torch.tensor([1e30, 1e30, 3e30, 3e30]),
    )
    y = op(x, rois.to(device), 3, mode=mode)
    assert not y[:9].any()
    assert torch.equal(y[9:], op(x, rois[9:].to(device), 3, mode=mode))


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 8, 4, 4), 0), ((1, 0, 4, 4), 2), ((1, 8, 0, 4), 2), ((0, 8, 4, 4), 2)]
)
def test_empty_tensors(device, shape, count):
    rois = boxes(count, 1)
    rois[1:, 0] = -0.5  # It is truncated to the first image.
    y = ops.roi_align(torch.ones(shape, device=device), rois.to(device))
    assert y.shape == (count, shape[1], 7, 7)
    assert not y.any()


def test_refusals():
    x = torch.ones(1, 2, 4, 4)
    for call, message in [
        (lambda: ops.roi_align(x, torch.ones(1, 4)), r"rois must be \[R, 5\]"),
        (lambda: ops.roi_align(x, torch.ones(1, 5), 0), "output_size must be"),
        (lambda: ops.roi_align(x, torch.ones(1, 5), sampling_ratio=2000), "at most 1024"),
        (lambda: ops.roi_align(x.repeat(1, 60, 1, 1), torch.ones(0, 5), 4096), "000 outputs"),
        (lambda: ops.roi_align_rotated(x, torch.ones(1, 5)), r"rois must be \[R, 6\]"),
        (lambda: ops.multilevel_roi_align(torch.ones(1, 5), [x]), "a positive number for each map"),
        (lambda: ops.multilevel_roi_align(torch.ones(1, 5), [x] * 9), "at most 8 maps"),
        (
            lambda: ops.multilevel_roi_align(torch.ones(1, 5), [x, x, x, x[:, :1]]),
            "agree in N and C",
        ),
    ]:
        with pytest.raises(opgraft.Error, match=message):
            call()


def test_opcheck_and_gradients(device):
    x, rois = torch.randn(2, 3, 9, 9, device=device), boxes(5, 2, 9).to(device)
    torch.library.opcheck(torch.ops.opgraft.roi_align.default, (x, rois))
    results = (
        each(x.requires_grad_(), rois, 3) for each in (ops.roi_align, torchvision.ops.roi_align)
    )
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


families = pytest.mark.parametrize(
    "op", [ops.roi_align, ops.roi_align_rotated, ops.multilevel_roi_align], ids=str
)


@families
@pytest.mark.parametrize("mode", MODES)
def test_the_standard_form(cli, tmp_path, op, mode):
    inputs, attributes = random_call(random.Random(mode).choice, "cpu", op, torch.float32)
    attributes |= {"mode": mode, "sampling_ratio": 2}
    flat, layout = torch.utils._pytree.tree_flatten(inputs)
    model = Lambda(lambda *x: op(*layout.unflatten(x), **attributes))
    torch.onnx.export(model, tuple(flat), path := tmp_path / "m.onnx", dynamo=False)
    expected = run_session(opgraft.session(path), *flat)
    torch.testing.assert_close(expected, model(*flat))
    assert cli("lower", path, "-o", path)[0] == 0
    assert relative_error(run_session(opgraft.session(path), *flat), expected) < 1e-5


@pytest.mark.gpu
@families
def test_through_the_plugin_interface(dtype, op):
    inputs, attributes = random_call(random.Random(3).choice, "cuda", op, dtype)
    place = 0 if op is ops.multilevel_roi_align else 1
    calls = [[x[:count] if i == place else x for i, x in enumerate(inputs)] for count in (40, 0, 2)]
    plugin = HostedOp(op, calls, attributes)
    for call in calls:
        torch.testing.assert_close(plugin(*call), op(*call, **attributes))


SIZES = {"output_height": 2, "output_width": 3}


def test_roi_align_nodes(cli, tmp_path):
    x, path = torch.randn(2, 3, 20, 20), tmp_path / "m.onnx"
    rois = torch.tensor([[1, 2.2, 3.1, 17.7, 30.3], [0, 9.4, 1.2, 11.9, 8.1]])
    expected = torchvision.ops.roi_align(x, rois, (2, 3), 0.5, aligned=True)
    for op_type, domain, inputs in [
        ("MMCVRoiAlign", "mmcv", [x, rois]),
        ("ROIAlign_TRT", "", [x, rois[:, 1:], rois[:, 0].int()]),
    ]:
        y, _ = graft_and_run(cli, path, op_type, domain, inputs, spatial_scale=0.5, **SIZES)
        torch.testing.assert_close(y, expected)

    turned = torch.cat([rois, torch.tensor([[0.3], [-1]])], 1)
    y, _ = graft_and_run(
        cli, path, "MMCVRoIAlignRotated", "mmdeploy", [x, turned], clockwise=1, **SIZES
    )
    torch.testing.assert_close(y, ops.roi_align_rotated(x, turned, (2, 3), clockwise=True))

    maps = [x, torch.randn(2, 3, 10, 10)]
    options = {"featmap_strides": [2.0, 4.0], "finest_scale": 8, "pool_mode": 1, **SIZES}
    y, _ = graft_and_run(cli, path, "MMCVMultiLevelRoiAlign", "mmdeploy", [rois, *maps], **options)
    levels = [torchvision.ops.roi_align(maps[i], rois, (2, 3), 0.5 / 2**i, 2) for i in (0, 1)]
    torch.testing.assert_close(y, torch.stack([levels[1][0], levels[0][1]]))
