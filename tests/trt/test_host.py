"""Plugins through the plugin host: built, saved, reloaded, attached and, on a GPU, run."""

import itertools

import pytest
import torch
from sample_ops import CASES, make_call
from support import assert_matches_oracle, tensorrt_file

import opgraft
from opgraft import _core, ops
from opgraft.pytorch.hosted import HostedOp, HostedPlugin
from opgraft.runtimes.fields import CHAR

pytestmark = pytest.mark.nvcc


def output_shapes(hosted, *extents):
    return [shape for _, shape, _ in hosted.plugin.layer.attach(0).reshape(extents)]


def test_shape_expressions_equal_pytorchs(samples):
    hosted = HostedOp(samples.extents, [[torch.empty(1, 1)], [torch.empty(80, 80)]])
    for a, b in [*torch.randint(1, 81, (40, 2)).tolist(), [7, 7]]:
        assert output_shapes(hosted, [a, b]) == [
            list(y.shape) for y in samples.extents(torch.empty(a, b))
        ]


def test_a_scale_that_no_ratio_follows_is_refused(samples):
    def build(*widths, factor=0.7):
        return HostedOp(
            samples.extents, [[torch.empty(width, 1)] for width in widths], {"factor": factor}
        )

    with pytest.raises(opgraft.Error, match=r"the scale 0\.7 takes the extent 90 to 62.*size="):
        build(10, 100)
    assert output_shapes(build(90), [90, 1])[0][-1] == 62  # A fixed extent needs no ratio.
    assert output_shapes(build(600, 706, factor=224 / 706), [706, 1])[0][-1] == 224


def test_the_workspace_covers_the_profile(samples):
    reverse = HostedOp(samples.reverse, [[torch.empty(n, dtype=torch.float16)] for n in (1, 1000)])
    assert reverse.plugin.layer.workspace_size == 2 * 2048
    assert reverse.plugin.layer.tactics == [1, 2]
    tile = HostedOp(samples.tile, [[torch.empty(2, 3), size] for size in ([1, 1], [4, 100])])
    assert tile.plugin.layer.workspace_size == 1024
    assert output_shapes(tile, [2, 3], [3, 50]) == [[3, 50]]


def test_a_pinned_tactic_leaves_the_builder_no_choice(samples):
    assert HostedOp(samples.reverse, [[torch.empty(4)]], {"tactic": 2}).plugin.layer.tactics == []


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            [torch.empty(2, 4, 4), torch.empty(1, 4, 4).int()],
            r"x must have rank 4, got rank 3 \[2, 4, 4\]",
        ),
        (
            [torch.empty(1, 2, 4, 4).long(), torch.empty(1, 4, 4).int()],
            "x must be float32, float16 or bfloat16, got int64",
        ),
        (
            [torch.empty(1, 2, 4, 4), torch.empty(1, 4, 5).int()],
            r"mask must be \[N, H, W\]; got x \[1, 2, 4, 4\]",
        ),
        ([torch.empty(1, 2, 4, 4)], "mask must be given"),
        ([torch.empty(1)] * 3, r"takes the inputs \(x, mask\), got 3 inputs"),
    ],
)
def test_errors_name_what_was_expected_and_what_came(masked_pool, inputs, message):
    with pytest.raises(opgraft.Error, match=f"demo::masked_pool: {message}"):
        HostedPlugin(masked_pool.library_path, "demo::masked_pool", {}, [inputs])


def test_an_op_without_a_cuda_kernel(samples):
    with pytest.raises(opgraft.Error, match="test::echo: x must be on cpu, got cuda"):
        HostedOp(samples.echo, [[torch.empty(1)]])


def test_a_size_that_comes_as_a_device_input(samples):
    with pytest.raises(opgraft.Error, match="size must be a shape input, got a device input"):
        HostedPlugin(samples.path, "test::tile", {}, [[torch.empty(2, 2), torch.empty(2).long()]])


def test_channels_last_only_without_padding():
    def build(channels):
        return HostedOp(
            ops.grid_sample,
            [[torch.empty(1, channels, 4, 4).half(), torch.empty(1, 3, 5, 2)]],
            channels_last=True,
        )

    [(_, _, strides)] = build(8).plugin.layer.attach(0).reshape([[1, 8, 4, 4], [1, 3, 5, 2]])
    assert strides == [120, 1, 40, 8]
    with pytest.raises(opgraft.Error, match="refuses input 0 as channels-last float16"):
        build(3)


@pytest.mark.gpu
@pytest.mark.parametrize("major", [10, 11])
def test_the_host_runs_nvidias_roi_align_to_torchvisions_result(major):
    from torchvision.ops import roi_align

    def inputs(n, height, count):
        corners = torch.rand(count, 2, device="cuda") * 20
        boxes = torch.cat([corners, corners + 2 + 20 * torch.rand(count, 2, device="cuda")], 1)
        return [
            torch.randn(n, 4, height, 24, device="cuda"),
            boxes,
            torch.randint(n, (count,), device="cuda").int(),
        ]

    examples = [inputs(3, 30, 9), inputs(1, 16, 2), inputs(2, 21, 5)]
    fields = {
        "output_height": 3,
        "output_width": 5,
        "sampling_ratio": 2,
        "spatial_scale": 0.5,
        "mode": 1,
        "coordinate_transformation_mode": 1,
    }
    run = HostedPlugin(
        tensorrt_file(f"libnvinfer_vc_plugin.so.{major}"), "ROIAlign_TRT", fields, examples
    ).attach()
    for x, boxes, batches in examples:
        expected = roi_align(
            x, torch.cat([batches[:, None], boxes], 1), (3, 5), 0.5, 2, aligned=True
        )
        torch.testing.assert_close(run(x, boxes, batches)[0], expected, rtol=1e-5, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_features_at_several_sizes_in_one_context(samples, dtype, case):
    calls = [make_call(case, n, "cuda", dtype) for n in (9, 2, 5, 9)]
    name, _, attributes = calls[0]
    op = getattr(samples, name)
    hosted = HostedOp(op, [args for _, args, _ in calls], attributes)
    for _, args, _ in calls:
        assert_matches_oracle(op, hosted(*args), *args, **attributes)


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
def test_max_min_odd_max_in_every_mode(dtype, channels_last):
    channels = 8 if channels_last else 3
    sizes = [(4, 17, 19), (1, 4, 4), (3, 5, 7), (4, 17, 19)]
    calls = [
        [
            torch.randn(n, channels, h, w, device="cuda").to(dtype),
            torch.rand(n, w, h, 2, device="cuda") * 3 - 1.5,
        ]
        for n, h, w in sizes
    ]
    for choice in itertools.product(
        ("nearest", "bilinear", "bicubic"), ("zeros", "border", "reflection"), (False, True)
    ):
        attributes = dict(zip(("mode", "padding_mode", "align_corners"), choice, strict=True))
        hosted = HostedOp(ops.grid_sample, calls, attributes, channels_last=channels_last)
        for args in calls:
            assert_matches_oracle(ops.grid_sample, hosted(*args), *args, **attributes)
    silu = HostedOp(ops.silu, [args[:1] for args in calls], channels_last=channels_last)
    for x, _ in calls:
        assert_matches_oracle(ops.silu, silu(x), x)


@pytest.mark.gpu
def test_each_image_of_a_batch_equals_its_solo_run():
    calls = [
        [torch.randn(n, 4, 9, 11, device="cuda"), torch.rand(n, 8, 8, 2, device="cuda")]
        for n in (1, 2, 33, 64)
    ]
    hosted = HostedOp(ops.grid_sample, calls)
    for x, grid in calls:
        solo = [hosted(x[i : i + 1], grid[i : i + 1]) for i in range(len(x))]
        torch.testing.assert_close(hosted(x, grid), torch.cat(solo))


@pytest.mark.gpu
@pytest.mark.parametrize("field", [(6, b"borderjunk"), (7, b"border\0")])
def test_border_padding_survives_serializing(field):
    creator = _core.find_creator(str(opgraft.library_path()), "opgraft::grid_sample", "")
    shape = [1, 1, 1, 2]
    layer = _core.Layer(
        creator,
        [_core.Field("padding_mode", CHAR, *field)],
        [_core.HostInput(1, shape, shape, shape, False, False)] * 2,
    )
    x, grid, y = torch.tensor([[3.0, 4], [9, 0], [0, 0]], device="cuda")
    context = layer.attach(0)
    context.reshape([shape, shape])
    context.enqueue([x.data_ptr(), grid.data_ptr()], [y.data_ptr()], 0, 0)
    assert y[0] == 4


@pytest.mark.gpu
def test_counts_of_five_none_and_five(samples):
    hosted = HostedOp(samples.positives, [[torch.empty(5)]])
    for sign, count in ((1, 5), (-1, 0), (1, 5)):
        x = sign * (1 + torch.rand(5, device="cuda"))
        kept, counted = hosted(x)
        assert torch.equal(kept, x[:count])
        assert counted == count


@pytest.mark.gpu
def test_an_empty_batch():
    calls = [
        [torch.randn(n, 3, 4, 4, device="cuda"), torch.rand(n, 2, 2, 2, device="cuda")]
        for n in (0, 2)
    ]
    assert HostedOp(ops.grid_sample, calls)(*calls[0]).shape == (0, 3, 2, 2)


@pytest.mark.gpu
def test_each_tactic_reaches_the_kernel(samples):
    x = torch.randn(1000, device="cuda")
    for tactic in (0, 1, 2):
        y, used = HostedOp(samples.reverse, [[x]], tactic=tactic)(x)
        assert used == tactic
        assert torch.equal(y, x.flip(0))


@pytest.mark.gpu
def test_each_context_has_its_state_and_releases_it(samples, tmp_path):
    journal, x = tmp_path / "journal", torch.zeros(4, device="cuda")
    plugin = HostedPlugin(samples.path, "test::ramp", {"journal": str(journal)}, [[x]])
    contexts = [plugin.attach(), plugin.attach()]
    assert [run(x)[0].tolist() for run in contexts * 2] == [[0, 1, 2, 0]] * 4
    contexts.clear()
    assert journal.read_text().split() == ["setup", "setup", "release", "release"]


@pytest.mark.gpu
def test_weights_go_to_the_gpu_once_for_all_contexts_and_calls(samples):
    index = torch.tensor([2, 0], device="cuda")
    plugin = HostedPlugin(samples.path, "test::lookup", {"table": [5.0, 6.0, 7.0]}, [[index]])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = [run(index)[0] for run in (plugin.attach(), plugin.attach()) for _ in range(3)]
        torch.cuda.synchronize()
    assert [result.tolist() for result in results] == [[7, 5]] * 6
    assert sum("HtoD" in event.name for event in profile.events()) == 1
