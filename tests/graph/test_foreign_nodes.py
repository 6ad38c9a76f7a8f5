"""Other projects' nodes, exported as those projects do, through graft and fold."""

import struct

import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto
from support import Lambda, node_model, op_types, plain_session, run_session
from torch.nn import functional

import opgraft
from opgraft.base.accuracy import relative_error


def sampler(mode, padding, aligned):
    return lambda x, grid: functional.grid_sample(x, grid, mode, padding, aligned)


def bicubic(aligned):
    return lambda x: functional.interpolate(x, None, (1.7, 0.6), "bicubic", aligned)


def packed(mode, padding, aligned):
    return struct.pack("<5qiiBi", 3, 5, 7, 4, 6, mode, padding, aligned, 0)


# The domain and type, the opset, the attributes, and what the node means.
NODES = [
    ("::SiLU", 12, {}, functional.silu),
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
    ("mmdeploy::TRTBicubicInterpolate", 11, {"scale_factor": [1.7, 0.6]}, bicubic(True)),
    (
        "mmdeploy::TRTBicubicInterpolate",
        17,
        {"scale_factor": [1.7, 0.6], "align_corners": 0},
        bicubic(False),
    ),
]


def make_model(path, name, opset, attributes, dtype, count):
    """The node, and then a Reshape that depends on its output's shape."""
    domain, op_type = name.split("::")
    tensors = {"x": (dtype, ["n", 3, "h", "w"]), "grid": (dtype, ["n", "rows", "columns", 2])}
    inputs = dict(list(tensors.items())[:count])
    model = onnx.load(node_model(path, op_type, domain, inputs, {"y": (dtype, None)}, opset))
    model.graph.node[0].attribute.extend(
        map(onnx.helper.make_attribute, attributes, attributes.values())
    )
    tail = onnx.parser.parse_graph("""tail (float[] y) => (float[] flat)
        <int64[1] one = {1}, int64[1] rest = {-1}> {
        shape = Shape(y)
        channels = Gather(shape, one)
        target = Concat<axis = 0>(rest, channels)
        flat = Reshape(y, target) }""")
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    model.graph.output[0].name = "flat"
    model.ir_version = 6
    onnx.save(model, path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(("name", "opset", "attributes", "meaning"), NODES)
def test_it_equals_pytorch(cli, tmp_path, name, opset, attributes, meaning, dtype):
    path, count = tmp_path / "m.onnx", 1 if "SiLU" in name or "Bicubic" in name else 2
    number = TensorProto.FLOAT if dtype == torch.float32 else TensorProto.FLOAT16
    make_model(path, name, opset, attributes, number, count)
    assert cli("graft", path, "-o", path)[1]["nodes"][0]["grafted"]
    assert cli("fold", path, "-o", path)[0] == 0
    assert op_types(path)[1:] == ["Reshape"]
    assert onnx.load(path).opset_import[0].version == opset
    onnx.checker.check_model(path)

    session = plain_session(path, opgraft.library_path())
    for n, height, width in [(1, 5, 7), (3, 10, 30)]:
        inputs = [torch.randn(n, 3, height, width), torch.rand(n, 4, width, 2) * 3 - 1.5]
        inputs = [x.to(dtype) for x in inputs[:count]]
        expected = meaning(*(x.double() for x in inputs)).reshape(-1, 3)
        found = run_session(session, *inputs)
        assert found.dtype == dtype
        assert relative_error(found, expected) < (2e-6 if dtype == torch.float32 else 1e-3)


def test_a_node_from_an_autograd_functions_symbolic(cli, tmp_path, dtype):
    class Custom(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: functional.silu(x))
        symbolic = staticmethod(lambda graph, x: graph.op("SiLU", x))

    model, path = Lambda(lambda x, y: torch.cat([Custom.apply(x), y])), tmp_path / "m.onnx"
    torch.onnx.export(
        model,
        (torch.ones(1, 3, dtype=dtype),) * 2,
        path,
        input_names=["x", "y"],
        dynamic_axes={"x": [0]},
        opset_version=13 if dtype == torch.bfloat16 else 12,
        operator_export_type=torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK,
        dynamo=False,
    )
    cli("graft", path, "-o", original := tmp_path / "grafted.onnx")
    cli("fold", original, "-o", folded := tmp_path / "folded.onnx")
    assert op_types(folded) == ["silu", "Concat"]
    x, y = torch.randn(5, 3).to(dtype), torch.randn(1, 3).to(dtype)
    torch.testing.assert_close(run_session(opgraft.session(folded), x, y), model(x, y))
    assert cli("verify", folded, "--original", path)[0] == 0


@pytest.mark.parametrize(
    ("name", "attributes", "count", "why"),
    [
        ("::GridSampler", {"paddingmode": 3}, 2, "its padding mode must be 0 to 2, got 3"),
        ("::GridSampler", {}, 1, "it must have 2 inputs and one output, got 1 and 1"),
        ("::TRT_PluginV2", {"name": "GridSampler", "data": b"\xff"}, 2, "53 bytes, got 1"),
        ("mmdeploy::TRTBicubicInterpolate", {}, 1, "its scale_factor must be two numbers"),
    ],
)
def test_a_malformed_one_stays(cli, tmp_path, name, attributes, count, why):
    make_model(path := tmp_path / "m.onnx", name, 11, attributes, TensorProto.FLOAT, count)
    before = ir.to_proto(ir.load(path))
    [decision] = cli("graft", path, "-o", path)[1]["nodes"]
    assert why in decision["why"]
    assert onnx.load(path) == before
