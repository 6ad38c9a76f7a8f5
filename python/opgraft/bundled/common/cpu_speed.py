"""Advice for the forms of a standard node that ONNX Runtime's own CPU kernel computes faster."""

import functools

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from opgraft.base.mappings import FASTER_THAN_ONNX_RUNTIME, Advice, leave
from opgraft.graph.bodies import standard_opset
from opgraft.graph.inference import Inference


@functools.cache
def _has_kernel(op_type: str, opset: int) -> bool:
    return any(
        (each.op_name, each.domain, each.provider) == (op_type, "", "CPUExecutionProvider")
        and each.version_range[0] <= opset <= each.version_range[1]
        for each in ort_state.get_all_opkernel_def()
    )


def onnxruntime_advice(node: ir.Node, inference: Inference, slow_form: str | None) -> Advice:
    """`slow_form` describes the node if the op is slower on it. That counts in fp32 only."""
    is_fp32 = inference[node.inputs[0]].dtype == ir.DataType.FLOAT
    if slow_form and is_fp32 and _has_kernel(node.op_type, standard_opset(inference.model)):
        return leave(f"ONNX Runtime's CPU kernel is as fast or faster with {slow_form}")
    return FASTER_THAN_ONNX_RUNTIME
