"""interpolate as an ONNX node and as a plugin, and its Resize attributes."""

import itertools
import random
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from interpolate_cases import Call, assert_equals_pytorch, random_calls
from onnx.reference import ReferenceEvaluator
from packaging.version import Version
from support import Lambda, assert_matches_oracle, plain_session, run_session
from torch.export import Dim
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.graph.lower import lower
from opgraft.pytorch.hosted import HostedOp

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
