"""graft grows grid_sample into flow_warp and affine_grid_sample, and leaves near misses alone."""

import functools

import onnx_ir as ir
import pytest
import torch
from fusion_checks import exported, graft_and_compare, run_model
from sampling_models import (
    mmagic_warp,
    pixel_grid,
    pwc_warp,
    raft_lookup,
    raft_sampler,
    rife_warp,
    spatial_transformer,
)
from support import HAS_OLD_RUNTIME, Lambda, op_types, plain_session, run_session, text_model
from torch.nn import functional

import opgraft
from opgraft.graph.graft import graft_model
from opgraft.graph.lower import lower

BY_DYNAMO = pytest.param(True, marks=pytest.mark.slow)


def warp_inputs(n=2, height=10, width=14, flow_extents=None):
    return torch.randn(n, 3, height, width), 3 * torch.randn(n, 2, *flow_extents or (height, width))


def affine_inputs(n=2, *extents):
    extents = extents or (10, 14)
    return torch.randn(n, 3, *extents), 0.6 * torch.randn(n, len(extents), len(extents) + 1)


def centred_warp(x, flow):
    size = torch.tensor(x.shape[:1:-1])
    grid = (2 * (pixel_grid(x, 2) + flow.permute(0, 2, 3, 1)) + 1) / size - 1
    return functional.grid_sample(x, grid, "bicubic", "reflection", align_corners=False)


WARPS = {
    "mmagic": mmagic_warp,
    "mmagic_unaligned": functools.partial(mmagic_warp, align_corners=False),
    "rife": rife_warp,
    "pytorch_pwc": functools.partial(rife_warp, inset=1, align_corners=False),
    "raft_sampler": raft_sampler,
    "pixel_centres": centred_warp,
}


@pytest.mark.parametrize("dynamo", [False, BY_DYNAMO])
@pytest.mark.parametrize("name", WARPS)
def test_a_warp_becomes_one_node(name, dynamo):
    stock = exported(WARPS[name], args := warp_inputs(), dynamo=dynamo)
    assert graft_and_compare(stock, WARPS[name], args).op_types == ["flow_warp"]


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        ("mmagic", False),
        ("rife", False),
        ("raft_sampler", False),
        pytest.param("mmagic", True, marks=pytest.mark.slow),
    ],
)
def test_warps_of_any_size(name, dynamo):
    stock = exported(WARPS[name], warp_inputs(), dynamic=True, dynamo=dynamo)
    # Only mmagic's function needs a flow of x's size.
    other = warp_inputs(3, 7, 20, flow_extents=None if name == "mmagic" else (9, 5))
    assert graft_and_compare(stock, WARPS[name], other).op_types[-1] == "flow_warp"


def test_a_flow_of_another_size_still_fails():
    model, _ = graft_model(exported(mmagic_warp, warp_inputs(), dynamic=True))
    with pytest.raises(opgraft.Error, match=r"Expand|Reshape"):
        run_model(model, *warp_inputs(flow_extents=(10, 13)))


def batched_warp(x, flow):
    moved = pixel_grid(x, 0).repeat(x.shape[0], 1, 1, 1) + flow
    across, down = (2 * moved[:, i] / (x.shape[3 - i] - 1) - 1 for i in range(2))
    return functional.grid_sample(x, torch.stack((across, down), 3), align_corners=True)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 10, 14), (2, 2, 1, 1), (2, 2, 10, 1)])
def test_a_flow_may_be_broadcast(shape, is_fixed):
    stock = exported(batched_warp, args := (warp_inputs()[0], torch.randn(shape)), dynamic=True)
    if is_fixed:
        stock.graph.inputs[1].shape = ir.Shape(shape)
    assert graft_and_compare(stock, batched_warp, args).op_types[-1] == "flow_warp"


@pytest.mark.parametrize("scales", [(1e-6, 1e-6), (1e-5, 1.1e-5)])
def test_small_scales_are_told_apart(scales):
    def warp(x, flow):
        return mmagic_warp(x, flow * torch.tensor(scales)[:, None, None])

    x, flow = warp_inputs()
    grafted = graft_and_compare(exported(warp, args := (x, flow / scales[0])), warp, args)
    assert grafted.op_types == ["Mul"] * (scales[0] != scales[1]) + ["flow_warp"]


@pytest.mark.parametrize("dynamo", [False, BY_DYNAMO])
def test_scaled_flows(dynamo):
    stock = exported(pwc_warp, args := warp_inputs(), dynamo=dynamo)
    grafted = graft_and_compare(stock, pwc_warp, args)
    warps = [node for node in grafted.nodes if node.op_type == "flow_warp"]
    assert [node.attributes["flow_scale"].value for node in warps] == [0.625, 0.625]
    assert not {"Sub", "grid_sample"} & set(grafted.op_types)


@pytest.mark.parametrize("dynamo", [False, BY_DYNAMO])
def test_each_level_of_a_lookup_is_a_scaled_flow(dynamo):
    stock = exported(raft_lookup, args := warp_inputs(), dynamo=dynamo)
    model, _ = graft_model(stock, ops=["flow_warp"])
    warps = [node for node in model.graph if node.op_type == "flow_warp"]
    assert [node.attributes["flow_scale"].value for node in warps] == [1, 0.5]
    assert not {"Sub", "grid_sample"} & {node.op_type for node in model.graph}
    torch.testing.assert_close(run_model(model, *args), raft_lookup(*args), rtol=0, atol=1e-4)


def two_warps(x, flows):
    return rife_warp(x, flows[:, :2]) + rife_warp(x, 0.5 * flows[:, 2:4])


def test_export_fuses_and_warps_with_other_channels_and_scales_share_a_function(tmp_path):
    args = torch.randn(1, 3, 10, 14), torch.randn(1, 5, 10, 14)
    opgraft.export(Lambda(two_warps), args, path := tmp_path / "m.onnx", graft=True)
    assert op_types(path) == ["flow_warp", "flow_warp", "Add"]
    for session in (opgraft.session(path), plain_session(path)):
        torch.testing.assert_close(run_session(session, *args), two_warps(*args))


def test_a_node_without_attributes_is_lowered_with_the_defaults():
    model, _ = graft_model(exported(mmagic_warp, args := warp_inputs()))
    model.functions.clear()
    for name in ("flow_scale", "flow_channel"):
        del model.graph[-1].attributes[name]
    lower(model)
    torch.testing.assert_close(run_model(model, *args), mmagic_warp(*args))


def test_a_half_model_gets_fp32_positions():
    x, flow = (each.half() for each in warp_inputs(1, 4, 1500))
    model, _ = graft_model(exported(mmagic_warp, (x, flow)))
    exact = mmagic_warp(x.float(), flow.float())
    torch.testing.assert_close(run_model(model, x, flow).float(), exact, rtol=0, atol=4e-3)


def with_one_pixel_moved(x, flow):
    nudge = torch.zeros(flow.shape[1:])
    nudge[1, 7, 9] = 0.01
    return mmagic_warp(x, flow + nudge)


NEAR_MISSES = {
    "divided_by_the_size": functools.partial(mmagic_warp, shrink=0),
    "height_first": lambda x, flow: mmagic_warp(x, flow.flip(1)),
    "mirrored": lambda x, flow: mmagic_warp(x, flow.flip(3)),
    "other_image": lambda x, flow: mmagic_warp(x, flow.flip(0)),
    "unequal_scales": lambda x, f: mmagic_warp(x, f * torch.tensor([1, 1.001])[:, None, None]),
    "clamped_far_out": lambda x, flow: mmagic_warp(x, flow.clamp(-1e4, 1e4)),
    "truncated": lambda x, flow: mmagic_warp(x, flow.int().float()),
    "squared": lambda x, flow: mmagic_warp(x, flow * flow),
    "one_pixel_moved": with_one_pixel_moved,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_the_op_does_not_compute_stays_outside_it(name):
    stock = exported(NEAR_MISSES[name], args := warp_inputs())
    last = graft_and_compare(stock, NEAR_MISSES[name], args).nodes[-1]
    assert last.op_type == ("grid_sample" if name == "divided_by_the_size" else "flow_warp")
    assert not last.inputs[1].is_graph_input()


@pytest.mark.parametrize(
    "size_of",
    [
        lambda x, flow: flow.shape[2:],
        lambda x, flow: (10, 14),
        lambda x, flow: [torch.as_tensor(each).clamp(max=512) for each in x.shape[2:]],
        lambda x, flow: [torch.as_tensor(each).clamp(max=8192) for each in x.shape[2:]],
        lambda x, flow: (torch.as_tensor(x.shape[2]).clamp(min=3), x.shape[3]),
        lambda x, flow: (x.shape[2], torch.as_tensor(x.shape[3]).clamp(min=3)),
    ],
    ids=["the_flows", "the_examples", "limited", "limited_far_up", "least_height", "least_width"],
)
def test_a_size_that_equals_xs_only_in_the_example_is_no_match(size_of):
    def sample(x, positions):
        height, width = size_of(x, positions)
        grid = torch.stack([positions[:, 0] / (width - 1), positions[:, 1] / (height - 1)], 3)
        return functional.grid_sample(x, 2 * grid - 1, align_corners=True)

    stock = exported(sample, warp_inputs(), dynamic=True)
    other = warp_inputs(flow_extents=(5, 6), height=12)
    assert graft_and_compare(stock, sample, other).op_types[-1] == "grid_sample"


def test_mode_nearest_is_not_fused():
    function = functools.partial(mmagic_warp, mode="nearest")
    grafted = graft_and_compare(exported(function, args := warp_inputs()), function, args)
    assert grafted.op_types[-1] == "grid_sample"
    assert "ties" in grafted.refusals


@pytest.mark.parametrize("dynamo", [False, BY_DYNAMO])
@pytest.mark.parametrize(
    ("extents", "size", "align_corners"),
    [((10, 14), None, False), ((10, 14), (2, 3, 6, 5), True), ((4, 5, 6), None, True)],
)
def test_a_spatial_transformer_becomes_one_node(extents, size, align_corners, dynamo):
    function = functools.partial(spatial_transformer, size=size, align_corners=align_corners)
    stock = exported(function, args := affine_inputs(2, *extents), dynamo=dynamo)
    assert graft_and_compare(stock, function, args).op_types == ["affine_grid_sample"]


def test_a_spatial_transformer_of_any_size():
    stock = exported(spatial_transformer, affine_inputs(), dynamic=True)
    grafted = graft_and_compare(stock, spatial_transformer, affine_inputs(3, 5, 9))
    # The older libraries cannot tell that theta has x's batch size already.
    expansion = ["Shape", "Gather", "Concat", "Expand"] if HAS_OLD_RUNTIME else []
    assert grafted.op_types == [*expansion, "affine_grid_sample"]


@pytest.mark.parametrize(
    "make_grid",
    [
        lambda theta, size: functional.affine_grid(theta, size, align_corners=True),
        lambda theta, size: functional.affine_grid(theta, size, align_corners=False) + 1e-3,
        lambda theta, size: functional.affine_grid(theta, size, align_corners=False).flip(3),
    ],
    ids=["other_alignment", "shifted", "height_first"],
)
def test_other_affine_grids_stay(make_grid):
    def sample(x, theta):
        return functional.grid_sample(x, make_grid(theta, x.shape), align_corners=False)

    grafted = graft_and_compare(exported(sample, args := affine_inputs()), sample, args)
    assert grafted.op_types[-1] == "grid_sample"


def test_a_base_that_the_caller_can_override_stays():
    stock = exported(rife_warp, warp_inputs())
    [add] = [node for node in stock.graph if node.op_type == "Add"][-1:]
    base = ir.val("base", ir.DataType.FLOAT, [2, 2, 10, 14])
    grid = functional.affine_grid(torch.eye(2, 3).expand(2, 2, 3), (2, 2, 10, 14), True)
    base.const_value = ir.tensor(grid.permute(0, 3, 1, 2).contiguous().numpy(), name="base")
    stock.graph.register_initializer(base)
    add.replace_input_with(0, base)
    assert graft_model(stock)[0].graph[-1].op_type == "flow_warp"
    stock.graph.inputs.append(base)
    assert graft_model(stock)[0].graph[-1].op_type == "grid_sample"


def transformer_with(path, nodes):
    """A spatial transformer, whose `size` these nodes compute."""
    graph = f"""g (float[n, 3, h, w] x, float[n, 2, 3] theta, float[n, 3, h, w] other)
        => (float[] y) {{ {nodes} grid = AffineGrid(theta, size) y = GridSample(x, grid) }}"""
    return ir.load(text_model(path / "m.onnx", graph, 20))


def test_inputs_may_differ_in_size_although_their_axes_have_one_name(tmp_path):
    stock = transformer_with(tmp_path, "size = Shape(other)")
    args = (*affine_inputs(), torch.rand(2, 3, 5, 6))
    graft_and_compare(stock, lambda x, theta, y: spatial_transformer(x, theta, y.shape), args)


@pytest.mark.parametrize("steps", [(1, 1, 2, 1), (1, 1, 1, 2), (1, 1, 3, 3)])
def test_a_size_that_is_rounded_up_is_no_match(tmp_path, steps):
    nodes = f"""step = Constant<value_ints = {list(steps)}>() own = Shape(x) lacking = Neg(own)
        rest = Mod(lacking, step) size = Add(own, rest)"""
    stock = transformer_with(tmp_path, nodes)
    assert graft_model(stock)[0].graph[-1].op_type == "grid_sample"


@pytest.mark.skipif(HAS_OLD_RUNTIME, reason="it cannot add uint8")
def test_integer_arithmetic_stays_outside_the_op():
    def warp(x, flow):
        return mmagic_warp(x, (flow + flow).float() / 64)

    args = warp_inputs()[0], torch.randint(256, (2, 2, 10, 14), dtype=torch.uint8)
    assert graft_and_compare(exported(warp, args), warp, args).op_types[-1] == "flow_warp"
