"""ms_deform_attn: its kernels against the per-level form in float64, and what it replaces."""

import functools
import math
import random

import pytest
import torch
from support import (
    Lambda,
    assert_as_exact_as,
    assert_matches_oracle,
    graft_and_run,
    op_types,
    run_session,
    run_under_isa,
    unaligned,
)
from torch.export import Dim
from torch.nn import functional

import onnxruntime
import opgraft
from opgraft import ops
from opgraft.bundled.ms_deform_attn.cases import level_tables, per_level_form
from opgraft.pytorch.hosted import HostedOp

PYRAMID = [(61, 83), (31, 42), (16, 21), (8, 11)]
PIXELS = sum(height * width for height, width in PYRAMID)


def problem(levels, images=2, queries=5, heads=2, depth=8, points=3, dtype=None, device="cpu"):
    axes = [sum(points)] if isinstance(points, list) else [len(levels), points]
    value = torch.randn(images, sum(h * w for h, w in levels), heads, depth)
    locations = 1.3 * torch.rand(images, queries, heads, *axes, 2) - 0.15
    weights = torch.rand(locations.shape[:-1])
    value, locations, weights = (x.to(device, dtype) for x in (value, locations, weights))
    return [value, *(x.to(device) for x in level_tables(levels)), locations, weights]


def check(y, value, shapes, _, locations, weights, points=()):
    levels = list(map(tuple, shapes.tolist()))
    assert y.dtype == value.dtype
    assert_as_exact_as(per_level_form, y, value, levels, locations, weights, points)


def check_random_problems(device, count):
    choice = random.Random(0).choice
    for _ in range(count):
        levels = [(choice([1, 2, 5, 9]), choice([1, 2, 6])) for _ in range(choice([1, 2, 3, 5]))]
        points = choice([1, 4, 7, [choice([1, 3, 6]) for _ in levels]])
        sizes = [choice(x) for x in ([1, 3], [2, 37], [1, 3, 8], [1, 4, 7, 8, 16, 24, 32, 71, 256])]
        inputs = problem(levels, *sizes, points, device=device)
        dtype = choice([torch.float32, torch.float16, torch.bfloat16])
        for index in choice([[0], [0, 4], [0, 3, 4]]):
            inputs[index] = inputs[index].to(dtype)
        if choice([False, True]):
            inputs[1:3] = (table.int() for table in inputs[1:3])
        inputs = [choice([x, x, unaligned(x)]) for x in inputs]
        listed = points if isinstance(points, list) else []
        check(ops.ms_deform_attn(*inputs, points=listed), *inputs, listed)


def test_random_problems(device):
    check_random_problems(device, 300)


@pytest.mark.slow
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    run_under_isa(isa, check_random_problems, "cpu", 100)


# Enough items for the CUDA kernel for many queries.
LARGE = {
    "encoder": {"queries": PIXELS, "heads": 8, "depth": 32, "points": 4},
    "odd_heads": {"queries": PIXELS, "heads": 7, "depth": 16, "points": 3},
    "wide_heads": {"queries": 4001, "heads": 3, "depth": 64, "points": 2},
    "widest_heads": {"queries": 2501, "heads": 2, "depth": 128, "points": 5},
    "listed_points": {"queries": 3001, "heads": 8, "depth": 32, "points": [3, 6, 0, 2]},
}


@pytest.mark.parametrize("name", LARGE)
def test_large_problems(launch, dtype, name):
    if launch.device == "cpu" and (dtype, name) != (torch.float32, "listed_points"):
        pytest.skip("these sizes matter to the CUDA kernels only")
    inputs = problem(PYRAMID, **LARGE[name], dtype=dtype, device=launch.device)
    inputs[0][0, 84, 0, 3] = math.inf  # Next to a corner, where windows are moved over it.
    points = LARGE[name]["points"] if name == "listed_points" else []
    y = launch(ops.ms_deform_attn, *inputs, points=points)
    assert_matches_oracle(ops.ms_deform_attn, y, *inputs, points=points)
    assert torch.equal(y.nan_to_num(), ops.ms_deform_attn(*inputs, points=points).nan_to_num())


@pytest.mark.parametrize("queries", [5, 12_000])
@pytest.mark.parametrize(
    "level",
    [
        (3, 4, 33),
        (3, 4, -1),
        (0, 4, 0),
        (-3, -4, 0),
        (7, 7, 0),
        (2**32, 2**32, 0),
        (3, 4, 2**63 - 1),
    ],
)
def test_a_level_that_does_not_fit_adds_nothing(device, queries, level):
    inputs = problem([(4, 8), (3, 4)], 1, queries, 4, 32, 2, device=device)
    value, shapes, starts, locations, weights = inputs
    shapes[1], starts[1] = torch.tensor(level[:2]), level[2]
    y = ops.ms_deform_attn(*inputs)
    check(y, value[:, :32], shapes[:1], None, locations[:, :, :, :1], weights[..., :1, :])
    assert_matches_oracle(ops.ms_deform_attn, y, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [300, 12_000])
def test_zeros_do_not_take_the_slow_path(queries):
    """TensorRT's builder times a plugin on zeros, to choose its type."""

    def microseconds(inputs):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(9):
                ops.ms_deform_attn(*inputs)
                torch.cuda.synchronize()
        return min(x.device_time for x in profile.events() if "attend" in x.name)

    inputs = problem(PYRAMID, 1, queries, 8, 32, 4, torch.float16, "cuda")
    assert microseconds(list(map(torch.zeros_like, inputs))) < 2 * microseconds(inputs)


@pytest.mark.parametrize("queries", [50, 12_000])
def test_wild_locations_add_nothing(device, queries):
    *tables, locations, weights = problem([(5, 6), (1, 3)], 1, queries, 4, 32, device=device)
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 7e7], device=device)
    choices = torch.randint(30, locations.shape, device=device)
    y = ops.ms_deform_attn(*tables, torch.where(choices < 6, wild[choices % 6], locations), weights)
    check(y, *tables, torch.where(choices < 6, 9, locations), weights)


@pytest.mark.parametrize("empty", ["images", "queries", "heads", "depth", "points"])
def test_empty_tensors(device, empty):
    inputs = problem([(2, 3)], device=device, **{empty: 0})
    y = ops.ms_deform_attn(*inputs)
    assert y.shape == (*inputs[3].shape[:2], inputs[0].shape[2] * inputs[0].shape[3])
    assert not y.any()


@pytest.mark.parametrize(
    ("index", "shape", "points", "message"),
    [
        (1, (2, 3), [], r"spatial_shapes must be \[L, 2\]"),
        (2, (3,), [], r"level_start_index must be \[L\]"),
        (3, (2, 5, 2, 2, 3, 3), [], "sampling_locations must have"),
        (4, (2, 5, 3, 2, 3), [], "attention_weights must fit"),
        (4, (2, 5, 2, 6), [], "without points"),
        (3, (2, 5, 2, 6, 2), [6], "a count for each level"),
        (4, (2, 5, 2, 6), [7, -1], "each from 0"),
        (0, (2, 2**27, 2, 8), [], "2,000,000,000 elements"),
    ],
)
def test_refusals(index, shape, points, message):
    inputs = problem([(2, 2), (1, 1)], device="meta")
    inputs[index] = inputs[index].new_empty(shape)
    inputs[4] = inputs[4].flatten(3) if points else inputs[4]
    with pytest.raises(RuntimeError, match=message):
        ops.ms_deform_attn(*inputs, points=points)


def test_opcheck_and_gradients(device):
    inputs = problem([(4, 5), (2, 3)], device=device)
    wanted = [inputs[index].requires_grad_() for index in (0, 3, 4)]
    torch.library.opcheck(torch.ops.opgraft.ms_deform_attn.default, inputs)
    theirs = per_level_form(wanted[0], [(4, 5), (2, 3)], *wanted[1:])
    grads = [
        torch.autograd.grad(y.square().sum(), wanted) for y in (ops.ms_deform_attn(*inputs), theirs)
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("points", [2, [3, 1]])
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_one_export_serves_any_levels_with_or_without_the_library(
    cli, tmp_path, points, index_type
):
    def inputs(levels, images, queries):
        made = problem(levels, images, queries, points=points)
        return [x if x.is_floating_point() else x.to(index_type) for x in made]

    listed = points if isinstance(points, list) else []
    model, path = Lambda(lambda *x: ops.ms_deform_attn(*x, points=listed)), tmp_path / "m.onnx"
    outer = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    opgraft.export(model, inputs([(4, 4), (2, 2)], 2, 5), path, ((outer, {}, {}, outer, outer),))
    cli("lower", path, "-o", lowered := tmp_path / "lowered.onnx")
    args = inputs([(7, 3), (1, 5)], 3, 11)
    for file in (path, lowered):
        check(run_session(opgraft.session(file), *args), *args, listed)


@pytest.mark.gpu
def test_through_the_plugin_interface(dtype):
    calls = [
        problem(levels, images, queries, 8, 32, 4, dtype, "cuda")
        for levels, images, queries in [
            (PYRAMID, 2, PIXELS),
            ([(2, 2)] * 4, 1, 1),
            (PYRAMID, 1, 301),
        ]
    ]
    plugin = HostedOp(ops.ms_deform_attn, calls)
    for inputs in calls:
        check(plugin(*inputs), *inputs)


LEVELS = [(8, 8), (4, 4), (2, 2)]


def attention_inputs(images=2, queries=5, levels=LEVELS):
    value = torch.randn(images, sum(h * w for h, w in levels), 2, 8)
    locations = torch.rand(images, queries, 2, len(levels), 4, 2)
    return value, locations, torch.rand(locations.shape[:-1])


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("op_type", "domain", "axes"),
    [
        ("MMCVMultiScaleDeformableAttention", "mmdeploy", (16,)),
        ("MultiscaleDeformableAttnPlugin_TRT", "", (2, 8)),
        ("MultiscaleDeformableAttnPlugin_TRT", "trt.plugins", (2, 8)),
    ],
)
def test_attention_nodes(cli, tmp_path, dtype, index_type, op_type, domain, axes):
    value, *rest = (each.to(dtype) for each in attention_inputs())
    tables = [each.to(index_type) for each in level_tables(LEVELS)]
    y, _ = graft_and_run(cli, tmp_path / "m.onnx", op_type, domain, [value, *tables, *rest])
    assert y.shape == (2, 5, *axes)
    assert_as_exact_as(per_level_form, y.flatten(2), value, LEVELS, *rest)


def attend(value, spatial_shapes, sampling_locations, attention_weights, mode="plain"):
    shift = 0.01 * (mode != "plain")
    return per_level_form(value, spatial_shapes, sampling_locations + shift, attention_weights)


class Attention(torch.nn.Module):
    def forward(self, value, locations, weights, mode="plain"):
        return attend(value, LEVELS, locations, weights, mode)


def test_a_function_is_swapped_only_where_it_was_shown_to_be_attention():
    model, args = Attention(), attention_inputs()
    assert "its results differ" in opgraft.graft(model, (*args, "shifted")).graft_report[0].why
    grafted = opgraft.graft(model, args)
    assert [(each.source, each.grafted) for each in grafted.graft_report] == [("attend", True)]
    for mode in ("plain", "shifted"):
        torch.testing.assert_close(grafted(*args, mode), model(*args, mode))


class Clamped(torch.nn.Module):
    def __init__(self, max_value=math.inf, max_weight=math.inf):
        super().__init__()
        self.max_value, self.max_weight = max_value, max_weight

    def forward(self, *inputs):
        return self.attend(*inputs)

    def attend(self, value, sampling_locations, attention_weights, spatial_shapes=LEVELS):
        value, weights = (
            value.clamp(max=self.max_value),
            attention_weights.clamp(max=self.max_weight),
        )
        return per_level_form(value, spatial_shapes, sampling_locations, weights)


@pytest.mark.parametrize("limit", [{"max_value": 10}, {"max_weight": 3}], ids=str)
def test_a_function_with_a_clamp_stays(limit):
    """Only the random inputs reach the first limit, and only the example the second."""
    model, (value, locations, weights) = Clamped(**limit), attention_inputs()
    report = opgraft.graft(model, (value, locations, 5 * weights)).graft_report
    assert any("its results differ" in decision.why for decision in report)


@pytest.mark.parametrize("levels", [LEVELS, LEVELS[:1]], ids=len)
@pytest.mark.parametrize("dynamo", [False, True])
def test_the_subgraph_with_an_open_batch(cli, tmp_path, levels, dynamo):
    model = Lambda(lambda value, *rest: per_level_form(value, levels, *rest))
    names, batch = ["value", "locations", "weights"], Dim("batch")
    shapes = {"dynamic_shapes": (({0: batch},) * 3,)}
    options = shapes if dynamo else {"dynamic_axes": {name: {0: "batch"} for name in names}}
    path, args = tmp_path / "m.onnx", attention_inputs(levels=levels)
    torch.onnx.export(model, args, path, input_names=names, dynamo=dynamo, **options)
    decision, *_ = cli("graft", path, "-o", path)[1]["nodes"]
    assert decision["grafted"], decision["why"]
    assert set(op_types(path)) <= {"ms_deform_attn", "Constant", "Reshape"}
    args = attention_inputs(3, levels=levels)
    torch.testing.assert_close(run_session(opgraft.session(path), *args), model(*args))


def written_out(value, locations, weights, level=None, result=None, grid=None, **sampling):
    """The per-level form, with a further step on the last level, the grids or the result."""
    images, _, heads, depth = value.shape
    grids, sampled = (grid or torch.clone)(2 * locations - 1), []
    for index, pixels in enumerate(value.split([h * w for h, w in LEVELS], 1)):
        image = pixels.permute(0, 2, 3, 1).reshape(-1, 8, *LEVELS[index])
        image = level(image) if level and index == len(LEVELS) - 1 else image
        points = grids[:, :, :, index].transpose(1, 2).flatten(0, 1)
        sampled.append(functional.grid_sample(image, points, align_corners=False, **sampling))
    shares = weights.transpose(1, 2).flatten(0, 1).flatten(2).unsqueeze(1)
    y = (torch.cat(sampled, -1) * shares).sum(-1).view(images, heads * depth, -1)
    return (result or torch.clone)(y).transpose(1, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"mode": "nearest"}, "its results differ"),
        ({"padding_mode": "border"}, "its results differ"),
        ({"level": lambda x: x.clamp(-2, 2)}, "it also has a Clip"),
        ({"level": torch.relu}, "it also has a Relu"),
        ({"result": lambda y: y[:, :, :100]}, "selects among its images or queries"),
        ({"result": lambda y: y[-4:]}, "selects among its images or queries"),
        ({"grid": lambda g: g[:, :100]}, "selects among its images or queries"),
    ],
)
def test_a_subgraph_with_another_meaning_stays(cli, tmp_path, change, reason):
    model, path = Lambda(functools.partial(written_out, **change)), tmp_path / "m.onnx"
    axes = {"value": {0: "n"}, "locations": {0: "n", 1: "q"}, "weights": {0: "n", 1: "q"}}
    options = {"input_names": list(axes), "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(model, attention_inputs(), path, **options)
    decision, *_ = cli("graft", path, "-o", path, "--ops", "ms_deform_attn")[1]["nodes"]
    assert decision["grafted"] if reason is None else reason in decision["why"]
    assert op_types(path).count("GridSample") == (3 if reason else 0)


def test_a_subgraph_that_masks_one_pixel_stays(cli, tmp_path, monkeypatch):
    mask, sample = torch.ones(99, 99), functional.grid_sample
    mask[0, 0] = 0

    def masked(x, *rest, **options):
        return sample(x * mask if x.shape[2:] == mask.shape else x, *rest, **options)

    monkeypatch.setattr(functional, "grid_sample", masked)
    levels = [(4, 4), (99, 99)]
    model = Lambda(lambda value, *rest: per_level_form(value, levels, *rest))
    args = attention_inputs(1, 2, levels)
    torch.onnx.export(model, args, path := tmp_path / "m.onnx", dynamo=False)
    decision, *_ = cli("graft", path, "-o", path, "--ops", "ms_deform_attn")[1]["nodes"]
    assert "it changes some pixels" in decision["why"]


def test_a_subgraph_of_one_point_with_border_padding_stays(cli, tmp_path, monkeypatch):
    bordered = functools.partial(functional.grid_sample, padding_mode="border")
    monkeypatch.setattr(functional, "grid_sample", bordered)
    model = Lambda(lambda value, *rest: per_level_form(value, [(16, 16)], *rest))
    args = torch.randn(1, 256, 1, 4), torch.rand(1, 1, 1, 1, 1, 2), torch.rand(1, 1, 1, 1, 1)
    torch.onnx.export(model, args, path := tmp_path / "m.onnx", dynamo=False)
    decision, *_ = cli("graft", path, "-o", path, "--ops", "ms_deform_attn")[1]["nodes"]
    assert "it does not pad with zeros" in decision["why"]


@pytest.mark.parametrize("is_learned", [False, True], ids=["merged_reshapes", "constant_grids"])
def test_the_subgraph_after_an_optimiser(cli, tmp_path, is_learned):
    value, locations, weights = attention_inputs()

    def forward(value, *rest):
        own, logits = rest or (locations, weights)
        return per_level_form(value, LEVELS, own, logits.flatten(3).softmax(-1).view_as(logits))

    args = (value,) if is_learned else (value, locations, weights.flatten(2))
    model = Lambda(
        lambda x, *rest: forward(x, *rest[:1], *(y.view(weights.shape) for y in rest[1:]))
    )
    torch.onnx.export(model, args, raw := tmp_path / "raw.onnx", dynamo=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path := tmp_path / "m.onnx")
    onnxruntime.InferenceSession(raw, options, ["CPUExecutionProvider"])
    cli("graft", path, "-o", path)
    assert "ms_deform_attn" in op_types(path)
    torch.testing.assert_close(run_session(opgraft.session(path), *args), model(*args))
