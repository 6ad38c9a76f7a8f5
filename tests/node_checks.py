"""Checks of node mappings that the tests of several ops share."""

import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import TensorProto
from support import node_model, op_types, plain_session, run_session, text_model

import opgraft
from opgraft.base.accuracy import relative_error

fp32_and_fp16 = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"]
)


def assert_node_stays(cli, tmp_path, graph, why):
    """`graph` is in ONNX's text syntax, and has one node that graft must leave for that reason."""
    path = text_model(tmp_path / "m.onnx", graph, 24)
    status, result, _ = cli("graft", path, "-o", tmp_path / "out.onnx", "--ops", "all")
    [decision] = result["nodes"]
    assert (status, decision["grafted"]) == (0, False)
    assert why in decision["why"]
    assert onnx.load(tmp_path / "out.onnx") == ir.to_proto(ir.load(path))


def _foreign_model(path, name, opset, attributes, dtype, count):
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


def assert_foreign_node_equals(meaning, cli, tmp_path, name, opset, attributes, dtype, inputs):
    """Grafts and folds another project's node, of that many inputs, and compares with `meaning`."""
    path = tmp_path / "m.onnx"
    number = TensorProto.FLOAT if dtype == torch.float32 else TensorProto.FLOAT16
    _foreign_model(path, name, opset, attributes, number, inputs)
    assert cli("graft", path, "-o", path)[1]["nodes"][0]["grafted"]
    assert cli("fold", path, "-o", path)[0] == 0
    assert op_types(path)[1:] == ["Reshape"]
    assert onnx.load(path).opset_import[0].version == opset
    onnx.checker.check_model(path)

    session = plain_session(path, opgraft.library_path())
    for n, height, width in [(1, 5, 7), (3, 10, 30)]:
        tensors = [torch.randn(n, 3, height, width), torch.rand(n, 4, width, 2) * 3 - 1.5]
        tensors = [x.to(dtype) for x in tensors[:inputs]]
        expected = meaning(*(x.double() for x in tensors)).reshape(-1, 3)
        found = run_session(session, *tensors)
        assert found.dtype == dtype
        assert relative_error(found, expected) < (2e-6 if dtype == torch.float32 else 1e-3)


def assert_foreign_node_stays(cli, tmp_path, name, attributes, inputs, why):
    _foreign_model(path := tmp_path / "m.onnx", name, 11, attributes, TensorProto.FLOAT, inputs)
    before = ir.to_proto(ir.load(path))
    [decision] = cli("graft", path, "-o", path)[1]["nodes"]
    assert why in decision["why"]
    assert onnx.load(path) == before
