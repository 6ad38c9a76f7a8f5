"""Teaches torch.onnx.export(dynamo=False) to write an op as one node."""

import functools
from typing import TYPE_CHECKING, Any

import torch
import wrapt

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op, follow
from opgraft.pytorch.arguments import Arguments
from opgraft.pytorch.dtypes import FROM_TORCH
from opgraft.pytorch.schema import qualified_name

if TYPE_CHECKING:
    from opgraft.graph import nodes
else:
    nodes = wrapt.lazy_import("opgraft.graph.nodes")


_SUFFIXES = {int: "i", float: "f", str: "s"}
_OLDEST_OPSET = 9


def register(op: Op) -> None:
    symbolic = functools.wraps(_write_node)(functools.partial(_write_node, op))
    torch.onnx.register_custom_op_symbolic(qualified_name(op.name), symbolic, _OLDEST_OPSET)


def _write_node(op: Op, graph: Any, *args: torch.Value) -> Any:
    schema = op.schema
    first_attribute = len(schema.inputs)
    given: list[Any] = [None if _is_none(value) else value for value in args[:first_attribute]]
    if schema.inputs[-1].variadic:
        given[-1] = list(given[-1].node().inputs())
    tensors, sizes = Arguments(schema).split(given)
    inputs = tensors + [size if size is None else _size_tensor(graph, size) for size in sizes]
    # From the trace, since the exporter has rounded its own copies of lists to float32.
    traced_values = list(graph.original_node.inputs())[first_attribute:]
    attributes = {
        attribute.name: _constant(op, attribute.name, value)
        for attribute, value in zip(schema.attributes, traced_values, strict=True)
    }
    dtypes = [None if x is None else FROM_TORCH.get(x.type().dtype(), 0) for x in inputs]
    form = nodes.node_form(op, dtypes, attributes)
    extents = _known_extents(op, attributes, tensors, dtypes) if not any(sizes) else None

    for index, placeholder in form.placeholders.items():
        inputs[index] = graph.op("Constant", value_t=_tensor(placeholder))
    result = graph.op(
        f"{op.name.domain or 'onnx'}::{op.name.name}",
        *inputs[: form.num_inputs],
        outputs=len(schema.outputs),
        **dict(map(_keyword, form.attributes.items())),
    )
    outputs = result if isinstance(result, tuple) else (result,)
    for index, (output, traced) in enumerate(
        zip(outputs, graph.original_node.outputs(), strict=True)
    ):
        unknown = [None] * traced.type().dim()
        output.setType(traced.type().with_sizes(extents[index] if extents else unknown))
    return result


def _is_none(value: torch.Value) -> bool:
    return bool(value.node().mustBeNone())


def _size_tensor(graph: Any, size: Any) -> Any:
    if size.node().kind() != "prim::ListConstruct":
        return size
    values = [torch.onnx.symbolic_helper._parse_arg(each, "i") for each in size.node().inputs()]
    return graph.op("Constant", value_t=torch.tensor(values, dtype=torch.int64))


def _constant(op: Op, name: str, value: torch.Value) -> Any:
    node = value.node()
    if node.kind() == "prim::ListConstruct":
        return [_constant(op, name, item) for item in node.inputs()]
    if node.kind() != "prim::Constant":
        raise Error(f"{op.name}: {name} must be a constant, got the result of {node.kind()}")
    constant = value.toIValue()
    return constant.tolist() if isinstance(constant, torch.Tensor) else constant


def _known_extents(
    op: Op, attributes: dict[str, Any], tensors: list[Any], dtypes: list[int | None]
) -> list[list[int | None]] | None:
    """Returns the output extents that hold for every input, unlike the traced ones."""
    if any(x is not None and x.type().varyingSizes() is None for x in tensors):
        return None
    inputs = [
        None if x is None else (dtype or 0, x.type().varyingSizes())
        for x, dtype in zip(tensors, dtypes, strict=False)
    ]
    return [extents for _, _, extents in _core.Node(op.schema, attributes).infer(inputs).outputs]


def _tensor(array: Any) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype)


def _keyword(attribute: tuple[str, Any]) -> tuple[str, Any]:
    name, value = attribute
    if hasattr(value, "dtype"):
        return f"{name}_t", _tensor(value)
    return f"{name}_{_SUFFIXES[type(value[0] if isinstance(value, list) else value)]}", value


follow(register)
