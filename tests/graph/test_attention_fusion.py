"""How ms_deform_attn grows over its neighbours, and the near misses that it must leave."""

import onnx_ir as ir
import pytest
import torch
from support import op_types
from torch import nn
from torch.export import Dim

import opgraft
from opgraft import ops
from opgraft.bundled.ms_deform_attn.cases import level_tables, per_level_form
from opgraft.graph.files import load_model, save_model
from opgraft.graph.graft import graft_model
from opgraft.graph.precision import reduce_precision

LEVELS = [(6, 9), (3, 5), (2, 2)]
HEADS, POINTS, CHANNELS = 3, 3, 12  # Equal to the levels, so that no shape gives a mix-up away.
FUSED = "ms_deform_attn_fused"


def attend(value, spatial_shapes, sampling_locations, attention_weights):
    return per_level_form(value, spatial_shapes, sampling_locations, attention_weights)


def in_pixels(r, offsets, shapes):
    return r[..., :2] + offsets / torch.stack([shapes[:, 1], shapes[:, 0]], -1)[:, None]


def in_boxes(r, offsets, _):
    return r[..., :2] + offsets / POINTS * r[..., 2:] * 0.5


def over_points(logits):
    return logits.flatten(3).softmax(-1).view_as(logits)


class Layer(nn.Module):
    """Its parts can be exchanged. With `shapes` as an input, it calls the op itself."""

    def __init__(self, locate=in_pixels, weigh=over_points, mask=None, also=lambda **_: ()):
        super().__init__()
        self.locate, self.weigh, self.mask, self.also = locate, weigh, mask, also
        points = HEADS * len(LEVELS) * POINTS
        self.value, self.offsets, self.logits = (
            nn.Linear(CHANNELS, width) for width in (CHANNELS, 2 * points, points)
        )
        self.eval()

    def forward(self, query, memory, boxes, shapes=None, starts=None):
        axes = (*query.shape[:2], HEADS, len(LEVELS), POINTS)
        value = self.value(memory)
        value = value if self.mask is None else self.mask(value, memory[..., :1] > 0.5)
        value = value.view(*memory.shape[:2], HEADS, CHANNELS // HEADS)
        offsets, logits = self.offsets(query).view(*axes, 2), self.logits(query).view(axes)
        table = torch.tensor(LEVELS) if shapes is None else shapes
        locations = self.locate(boxes[:, :, None, :, None], offsets, table)
        weights = self.weigh(logits)
        if shapes is None:
            y = attend(value, LEVELS, locations, weights)
        else:
            y = ops.ms_deform_attn(value, shapes, starts, locations, weights)
        return y, *self.also(locations=locations, weights=weights, offsets=offsets, value=value)


def inputs(images=2, queries=5, levels=LEVELS, tables=False):
    pixels = sum(height * width for height, width in levels)
    tensors = [torch.randn(images, count, CHANNELS) for count in (queries, pixels)]
    boxes = torch.rand(images, queries, len(levels), 4)
    return (*tensors, boxes, *(level_tables(levels) if tables else ()))


def assert_equals_model(path, model, args, tolerance=1e-5):
    session = opgraft.session(path)
    given = dict(zip(NAMES, args, strict=False))
    found = session.run(None, {x.name: given[x.name].numpy() for x in session.get_inputs()})
    with torch.no_grad():
        for ours, theirs in zip(map(torch.from_numpy, found), model(*args), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


NAMES = ["query", "memory", "boxes", "shapes", "starts"]


def grafted(path, model, args, opset=17, **options):
    """Exports with a dynamic batch and query count, and returns the decisions of the fusion."""
    axes = {"query": {0: "n", 1: "q"}, "memory": {0: "n"}, "boxes": {0: "n", 1: "q"}}
    axes["memory"] |= {1: "s"} if len(args) > 3 else {}
    names = NAMES[: len(args)]
    torch.onnx.export(
        model, args, path, dynamo=False, opset_version=opset, input_names=names, dynamic_axes=axes
    )
    result, decisions = graft_model(load_model(path), "onnxruntime", **options)
    save_model(result, path)
    return [each for each in decisions if each.op.endswith(FUSED)]


def fused_node(path):
    [node] = (node for node in ir.load(path).graph if node.op_type == FUSED)
    return node


EXACT = {
    "points": in_pixels,
    "flipped": lambda r, x, s: x / s.flip(1)[:, None] + r[..., :2],
    "reciprocal": lambda r, x, s: r[..., :2] + (1 / s.flip(1)[:, None].float()) * x,
    "one_point_for_all_levels": lambda r, x, s: in_pixels(r[:, :, :, :1], x, s),
    "one_point_for_all_images": lambda r, x, s: in_pixels(r[:1], x, s),
    "bounded_offsets": lambda r, x, s: in_pixels(r, x.tanh() * 3, s),
    "offsets_of_one_image": lambda r, x, s: in_pixels(r, x[:1], s),
    "offsets_of_one_query": lambda r, x, s: in_boxes(r, x[:, :1], s),
    "boxes": in_boxes,
    "regrouped": lambda r, x, s: r[..., :2] + (r[..., 2:] * 0.1) * x,
    "size_first": lambda r, x, s: in_boxes(torch.cat([r[..., 2:], r[..., :2]], -1), x, s),
    "swapped_halves": lambda r, x, s: r[..., 2:] + x * r[..., :2],
    "shared_sizes": lambda r, x, s: r[..., :2] + x * r[:, :, :, :1, :, 2:],
    "strided_halves": lambda r, x, s: r[..., ::2] + x * r[..., 1::2],
    "over_sizes": lambda r, x, s: r[..., :2] + x * (1 / (r[..., 2:] + 9)),
}


@pytest.mark.parametrize("tables", [False, True], ids=["fixed_levels", "levels_as_inputs"])
@pytest.mark.parametrize("name", EXACT)
def test_locations_that_fuse(tmp_path, name, tables):
    model, path = Layer(EXACT[name]), tmp_path / "m.onnx"
    [decision] = grafted(path, model, inputs(tables=tables))
    assert decision.grafted, decision.why
    assert not {"Softmax", "ms_deform_attn"} & set(op_types(path))
    levels = [(4, 3), (7, 2), (1, 5)] if tables else LEVELS
    assert_equals_model(path, model, inputs(3, 7, levels, tables))


NEAR_MISSES = {
    "height_first": {"locate": lambda r, x, s: in_pixels(r, x, s.flip(1))},
    "one_less": {"locate": lambda r, x, s: in_pixels(r, x, s - 1 + (s == 1))},
    "first_level": {"locate": lambda r, x, s: in_pixels(r, x, s[:1])},
    "levels_along_points": {"locate": lambda r, x, s: r[..., :2] + x / s.flip(1)},
    "almost": {"locate": lambda r, x, s: r[..., :2] + x / (s.flip(1) * 1.0001)[:, None]},
    "subtracted": {"locate": lambda r, x, s: r[..., :2] - x / s.flip(1)[:, None]},
    "references_along_heads": {"locate": lambda r, x, s: in_pixels(r.transpose(2, 3), x, s)},
    "sizes_along_points": {"locate": lambda r, x, s: r[..., :2] + x * r[..., 2:].transpose(3, 4)},
    "divided_by_sizes": {"locate": lambda r, x, s: r[..., :2] + x / (r[..., 2:] + 9)},
    "scale_by_axis": {
        "locate": lambda r, x, s: r[..., :2] + x * r[..., 2:] * torch.tensor([0.1, 0.2])
    },
    "boxes_over_levels": {"locate": lambda r, x, s: r[..., :2] + x * r[..., 2:] / s[:, None]},
    "softmax_in_a_level": {"weigh": lambda x: x.softmax(-1)},
    "softmax_over_levels": {"weigh": lambda x: x.softmax(-2)},
    "softmax_over_heads": {"weigh": lambda x: x.flatten(3).softmax(2).view_as(x)},
    "softmax_over_a_query": {"weigh": lambda x: x.flatten(2).softmax(2).view_as(x)},
    "strided_softmax": {"weigh": lambda x: x.flatten(2, 3).softmax(2).view_as(x)},
    "transposed_weights": {"weigh": lambda x: over_points(x).transpose(3, 4)},
    "scaled_weights": {"weigh": lambda x: over_points(x) * 2},
    "sigmoid": {"weigh": torch.sigmoid},
}


@pytest.mark.parametrize("tables", [False, True], ids=["fixed_levels", "levels_as_inputs"])
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_right(tmp_path, name, tables):
    model, path = Layer(**NEAR_MISSES[name]), tmp_path / "m.onnx"
    decisions = grafted(path, model, inputs(tables=tables))
    assert_equals_model(path, model, inputs(3, 7, tables=tables))
    # Here the op may take the part that fits, and leave the rest in its offsets.
    if name not in ("scale_by_axis", "boxes_over_levels"):
        assert not any(each.grafted for each in decisions)


@pytest.mark.parametrize(
    "normaliser",
    [lambda s: torch.tensor(LEVELS), lambda s: s.clamp(min=2)],
    ids=["fixed", "clamped"],
)
def test_a_normaliser_that_only_equals_the_sizes_in_the_example_stays(tmp_path, normaliser):
    model, path = Layer(lambda r, x, s: in_pixels(r, x, normaliser(s))), tmp_path / "m.onnx"
    [decision] = grafted(path, model, inputs(tables=True))
    assert "neither points" in decision.why
    assert_equals_model(path, model, inputs(1, 2, [(4, 3), (7, 2), (1, 5)], True))


@pytest.mark.parametrize("kept", ["locations", "weights", "offsets", "value"])
def test_intermediate_values_with_other_users(tmp_path, kept):
    model = Layer(
        mask=lambda x, is_padding: x.masked_fill(is_padding, 0), also=lambda **x: [x[kept]]
    )
    [decision] = grafted(path := tmp_path / "m.onnx", model, inputs())
    assert decision.grafted
    assert op_types(path).count("MatMul") == (2 if kept == "value" else 3)
    assert_equals_model(path, model, inputs(3, 7))


MASKS = {
    "filled": (lambda x, is_padding: x.masked_fill(is_padding, 0), True),
    "selected": (lambda x, is_padding: torch.where(is_padding, x, 0), True),
    "with_ones": (lambda x, is_padding: x.masked_fill(is_padding, 1), False),
    "by_channel": (lambda x, _: x.masked_fill(x > 0, 0), False),
    "of_one_image": (lambda x, is_padding: x.masked_fill(is_padding[:1], 0), False),
}


@pytest.mark.parametrize("name", MASKS)
def test_padding_masks(tmp_path, name):
    mask, is_taken = MASKS[name]
    grafted(path := tmp_path / "m.onnx", model := Layer(mask=mask), inputs())
    assert (len(fused_node(path).inputs) == 7) == is_taken == ("Where" not in op_types(path))
    assert_equals_model(path, model, inputs(3, 7))


def test_the_projections_become_one(tmp_path):
    grafted(path := tmp_path / "m.onnx", Layer(in_boxes), inputs())
    assert op_types(path).count("MatMul") == 2
    assert not {"Div", "Mul", "Slice"} & set(op_types(path))


class QuantisedLinear(nn.Linear):
    def forward(self, x):
        weight = torch.fake_quantize_per_tensor_affine(self.weight, 0.01, 0, -128, 127)
        return nn.functional.linear(x, weight, self.bias)


def test_a_quantised_projection_stays(tmp_path):
    model = Layer()
    model.logits = QuantisedLinear(CHANNELS, model.logits.out_features)
    [decision] = grafted(path := tmp_path / "m.onnx", model, inputs())
    assert decision.grafted
    assert "DequantizeLinear" in op_types(path)


def test_narrowing_spares_the_references(tmp_path):
    grafted(path := tmp_path / "m.onnx", layer := Layer(in_boxes), inputs())
    reduce_precision(model := load_model(path), "fp16")
    save_model(model, path)
    value, _, _, references, projections, *_ = (x.dtype.name for x in fused_node(path).inputs)
    assert (value, references, projections) == ("FLOAT16", "FLOAT", "FLOAT16")
    assert_equals_model(path, layer, inputs(3, 7), 3e-3)


@pytest.mark.parametrize("locate", [in_pixels, in_boxes])
def test_half_models(tmp_path, locate):
    model = Layer(locate, lambda x: over_points(x.float()).half()).half()
    args = [x.half() if x.is_floating_point() else x for x in inputs(tables=True)]
    [decision] = grafted(path := tmp_path / "m.onnx", model, tuple(args))
    assert decision.grafted, decision.why
    assert_equals_model(path, model, args, 1e-2)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["ms_deform_attn"], "ms_deform_attn"), ([FUSED], FUSED), ("all", FUSED)],
)
def test_choosing_the_ops(tmp_path, names, expected):
    grafted(path := tmp_path / "m.onnx", Layer(), inputs(), ops=names)
    assert [each for each in op_types(path) if "attn" in each] == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["option", "grafted_model", "file"])
def test_the_dynamo_exporter(cli, tmp_path, route):
    model, path = Layer(in_pixels if route == "option" else in_boxes), tmp_path / "m.onnx"
    n, q = Dim("n"), Dim("q")
    options = {"dynamic_shapes": ({0: n, 1: q}, {0: n}, {0: n, 1: q}), "input_names": NAMES[:3]}
    if route == "option":
        opgraft.export(model, inputs(), path, graft={"ops": [FUSED]}, **options)
    elif route == "grafted_model":
        opgraft.export(opgraft.graft(model, inputs()), inputs(), path, **options)
    else:
        torch.onnx.export(model, inputs(), path, dynamo=True, verbose=False, **options)
        cli("graft", path, "-o", path)
    assert not {"Softmax", "ms_deform_attn"} & set(op_types(path))
    assert_equals_model(path, model, inputs(3, 7))
    cli("lower", path, "-o", path)
    assert_equals_model(path, model, inputs(3, 7))


@pytest.mark.slow
def test_compile_fuses_only_a_grafted_model():
    model, args = Layer(), inputs(tables=True)
    for graft in (False, True):
        compiled = opgraft.compile(model, args, "onnxruntime", graft=graft)
        assert [name.name for name in compiled.needs] == [FUSED if graft else "ms_deform_attn"]
        torch.testing.assert_close(compiled(*args), model(*args))


@pytest.mark.tensorrt
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_in_an_engine_with_dynamic_shapes(precision):
    model = Layer(in_boxes, mask=lambda x, is_padding: x.masked_fill(is_padding, 0))
    n, q = Dim("n", max=4), Dim("q", max=8)
    engine = opgraft.compile(
        model,
        inputs(),
        "tensorrt",
        dynamic_shapes=({0: n, 1: q}, {0: n}, {0: n, 1: q}),
        graft=True,
        precision=precision,
        optimization_level=0,
    )
    assert [name.name for name in engine.needs] == [FUSED]
    for args in (inputs(3, 7), inputs(4, 2)):
        [y] = engine(*(x.cuda() for x in args))
        torch.testing.assert_close(y.cpu(), model(*args)[0], rtol=3e-3, atol=3e-3)
