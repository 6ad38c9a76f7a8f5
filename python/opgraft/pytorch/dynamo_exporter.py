"""Teaches torch.onnx.export(dynamo=True) to write an op as one node."""

import functools
from typing import Any

import onnx_ir as ir
from onnxscript import evaluator
from onnxscript.function_libs.torch_lib import registration
from onnxscript.onnx_types import TensorType

from opgraft.base.op import Op, follow
from opgraft.graph.builder import Builder
from opgraft.pytorch.arguments import Arguments, one_or_tuple
from opgraft.pytorch.schema import qualified_name


def register(op: Op) -> None:
    # The exporter reads this registry for every export, so users need no translation table.
    if qualified_name(op.name) in registration.default_registry:
        return

    @functools.wraps(_plain_signature)
    def translate(*args: Any, **attributes: Any) -> Any:
        return _write_node(op, args, attributes)

    registration.torch_op(qualified_name(op.name), trace_only=True)(translate)


def _plain_signature(x: TensorType) -> TensorType:
    """The signature shown to onnxscript, which warns about *args. This is never called."""
    return x


def _write_node(op: Op, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    graph = Builder(opset=18)
    tensors, sizes = Arguments(op.schema).split(args)
    inputs = tensors + [None if size is None else _size_tensor(graph, size) for size in sizes]
    outputs = graph.call(op, inputs, **attributes)
    recorder: Any = evaluator.default()
    recorder.nodes.extend(graph.nodes)
    return one_or_tuple(outputs)


def _size_tensor(graph: Builder, size: list[int | ir.Value]) -> ir.Value:
    if all(isinstance(extent, int) for extent in size):
        return graph.constant(size)
    pieces = [
        [extent] if isinstance(extent, int) else graph.Reshape(extent, [1]) for extent in size
    ]
    joined = graph.Concat(*pieces, axis=0)
    joined.dtype, joined.shape = ir.DataType.INT64, ir.Shape([len(size)])
    return joined


follow(register)
