"""The exporter's table of translations is built once, and still follows what is registered."""

import torch
from onnxscript import FLOAT, opset20
from onnxscript.function_libs.torch_lib import registration
from torch.onnx._internal.exporter._registration import ONNXRegistry

from opgraft.pytorch.exporter_registry import registry_reused

SINE = torch.ops.aten.sin.default


def forms(operator):
    with registry_reused():
        return ONNXRegistry.from_torchlib(opset_version=20).get_decomps(operator)


def test_it_is_built_once_and_a_callers_translation_does_not_stay():
    before = forms(SINE)
    with registry_reused():
        ONNXRegistry.from_torchlib(opset_version=20).register_op(SINE, lambda x: opset20.Cos(x))
    assert list(map(id, forms(SINE))) == list(map(id, before))


def test_an_operator_that_is_defined_after_its_translation_is_found():
    @registration.torch_op("registry_test::late", trace_only=True)
    def late(x: FLOAT) -> FLOAT:
        return x

    forms(SINE)
    torch.library.define("registry_test::late", "(Tensor x) -> Tensor")
    assert [x.onnx_function for x in forms(torch.ops.registry_test.late.default)] == [late]
