"""Infers types and shapes node by node: by ONNX's rules for standard nodes, by the op's for ours.

ONNX's whole-model inference stops at the first custom node.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op, find
from opgraft.graph import data_propagation
from opgraft.graph.data_propagation import KnownValues
from opgraft.graph.dim_products import DimProducts
from opgraft.graph.nodes import (
    domain_of,
    given_inputs,
    is_custom,
    is_overridable,
    name_of,
    read_node,
    subgraphs,
)

_UNNAMED = "opgraft.unnamed."
_EXTENT, _SIZE_VALUE, _COUNTED = 17, 18, 22  # Step codes of the shape tape, from abi.h.
# An op's input: its type or 0, and its extents if its rank is known. None if it is omitted.
_Operand = tuple[int, list[Any] | None] | None
_PROPAGATED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT)
_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    ValueError,  # A type that ONNX's rules do not know.
)
# ONNX defines these by a function body, and some of its releases have no inference rule for them.
_SAME_RULE = {"GreaterOrEqual": "Greater", "LessOrEqual": "Less"}
_LIKE_INPUT = ("GroupNormalization", "MeanVarianceNormalization")


@dataclasses.dataclass
class ValueInfo:
    """What is known about a value: its type, its shape and, if it is small, its elements."""

    dtype: ir.DataType | None = None
    dims: list[Any] | None = None
    """Numbers and symbolic names. An unknown extent gets a generated name, so it can be tracked."""
    contents: KnownValues | None = None

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    def shape(self) -> ir.Shape | None:
        if self.dims is None:
            return None
        return ir.Shape([None if _is_unnamed(dim) else dim for dim in self.dims])


def _is_unnamed(dim: Any) -> bool:
    return isinstance(dim, str) and dim.startswith(_UNNAMED)


def _dims_of(shape: ir.Shape | None) -> list[Any] | None:
    if shape is None:
        return None
    dims = (dim if isinstance(dim, int) else dim.value for dim in shape)
    return [None if dim in (-1, "", "?") else dim for dim in dims]


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Returns the tensor of a constant or of an initializer, even an overridable one."""
    try:
        return None if value is None else ir.convenience.get_const_tensor(value)
    except (TypeError, ValueError):  # A sparse tensor, or a function's attribute.
        return None


def fixed_tensor(model: ir.Model, value: ir.Value) -> ir.TensorProtocol | None:
    """Returns the tensor of a constant, or of an initializer that the caller cannot override."""
    return None if is_overridable(model, value) else constant_of(value)


class Inference:
    """`inference[value]` returns what is known about a value. The model is not modified.

    A runtime enforces declared extents only on the model's inputs. Elsewhere they may be stale, as
    after an input was made dynamic by hand. With `only_proven`, those numbers are ignored.
    """

    def __init__(self, model: ir.Model, only_proven: bool = False) -> None:
        self.model = model
        self._only_proven = only_proven
        self._facts: dict[ir.Value, ValueInfo] = {}
        self._names = itertools.count()
        self._products = DimProducts(self._new_name)
        self._open_calls: list[ir.Function] = []

    def __getitem__(self, value: ir.Value | None) -> ValueInfo:
        if value is None:
            return ValueInfo()
        if value not in self._facts:
            self.learn(value, self._of_constant(value))
        return self._facts[value]

    def walk(self, graph: ir.Graph | ir.Function) -> Iterator[ir.Node]:
        """Yields each node, subgraphs first, once its inputs and outputs are inferred.

        The caller may replace that node, and then calls `infer` on what it has put in.
        """
        for node in list(graph):
            for subgraph in subgraphs(node):
                yield from self.walk(subgraph)
            # An invalid node is skipped here; `opgraft doctor` reports it.
            with contextlib.suppress(Error):
                self.infer(node)
            yield node

    def infer(self, node: ir.Node) -> None:
        """Infers the node's outputs. Raises if an op's shape rule rejects the node."""
        function = self.model.functions.get(node.op_identifier())
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            found = []
        elif not is_custom(node):
            found = self._of_standard(node)
        elif op := find(name_of(node)):
            found = self._of_op(op, node)
        else:
            found = [] if function is None else self._of_call(function, node)
        for value, fact in zip(
            node.outputs, itertools.chain(found, iter(ValueInfo, None)), strict=False
        ):
            self.learn(value, fact)

    def learn(self, value: ir.Value, fact: ValueInfo) -> None:
        """Records `fact` for the value, merged with the type and shape that the model declares."""
        is_tensor = isinstance(value.type, ir.TensorType | None)
        dims, declared = fact.dims, _dims_of(value.shape) if is_tensor else None
        is_enforced = value.is_graph_input() and value.graph is self.model.graph
        if declared and self._only_proven and not is_enforced:
            declared = [None if isinstance(dim, int) else dim for dim in declared]
        if dims is None or (declared is not None and len(declared) == len(dims)):
            dims = declared and list(map(_more_informative, dims or declared, declared))
        if dims is not None:
            dims = [self._new_name() if dim is None else dim for dim in dims]
        dtype = fact.dtype or (value.dtype if is_tensor else None)
        # Python's numbers would not wrap or round as the other types do.
        is_propagated = dtype in (*_PROPAGATED_TYPES, ir.DataType.BOOL)
        items = fact.contents if is_propagated and dims is not None and len(dims) <= 1 else None
        if items is None and dtype in _PROPAGATED_TYPES and dims is not None and len(dims) <= 1:
            length = dims[0] if dims else 1
            items = [None] * length if length in range(data_propagation.MAX_LENGTH + 1) else None
        self._facts[value] = ValueInfo(dtype, dims, items)

    def _new_name(self) -> str:
        return f"{_UNNAMED}{next(self._names)}"

    def _of_constant(self, value: ir.Value) -> ValueInfo:
        if (tensor := constant_of(value)) is None:
            return ValueInfo()
        fact = ValueInfo(tensor.dtype, list(tensor.shape.numpy()))
        if is_overridable(self.model, value):
            return ValueInfo(tensor.dtype)
        if tensor.dtype in _PROPAGATED_TYPES and tensor.size <= data_propagation.MAX_LENGTH:
            fact.contents = tensor.numpy().ravel().tolist()
        return fact

    def _of_standard(self, node: ir.Node) -> list[ValueInfo]:
        inputs = [self[value] for value in node.inputs]
        if node.op_type == "Constant":
            return [self._of_constant(node.outputs[0])]
        if node.op_type == "If" and len(subgraphs(node)) == 2:
            return list(map(_common, *([self[x] for x in g.outputs] for g in subgraphs(node))))
        if bodies := subgraphs(node):
            # A Loop's body gives its condition first. Other such nodes need not give tensors.
            first = {"Loop": 1, "Scan": 0}.get(node.op_type)
            results = [] if first is None else bodies[0].outputs[first:]
            return [ValueInfo(self[x].dtype) for x in results]
        if node.op_type == "Shape" and inputs and inputs[0].dims is not None:
            dims = inputs[0].dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
            return [ValueInfo(ir.DataType.INT64, [len(dims)], dims)]
        if node.op_type in _LIKE_INPUT:
            return [ValueInfo(fact.dtype, fact.dims) for fact in inputs[:1]]
        found = self._by_onnx(node, inputs)
        if found:
            found[0].contents = data_propagation.propagate(node, [fact.contents for fact in inputs])
        is_reshape = node.op_type == "Reshape" and len(inputs) == 2  # It had one before opset 5.
        if found and is_reshape and (target := inputs[1].contents) is not None:
            old = inputs[0].dims
            copies = {} if node.attributes.get_int("allowzero") else dict(enumerate(old or ()))
            stated = [
                copies.get(axis) if x == 0 else None if x == -1 else x
                for axis, x in enumerate(target)
            ]
            stated = stated if old is None else self._products.completed(stated, old)
            found[0].dims = list(map(_more_informative, stated, found[0].dims or stated))
        return found

    def _by_onnx(self, node: ir.Node, inputs: list[ValueInfo]) -> list[ValueInfo]:
        names = ["" if value is None else f"x{index}" for index, value in enumerate(node.inputs)]
        outputs = [f"y{index}" for index in range(len(node.outputs))]
        types, data = {}, {}
        for name, value, fact in zip(names, node.inputs, inputs, strict=True):
            if value is not None and fact.dtype is not None:
                types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, fact.dims)
            elif value is not None and value.type is not None:
                types[name] = ir.serde.serialize_type(value.type)
            elif value is not None:
                return []
            if fact.dtype and fact.dims is not None and data_propagation.is_known(fact.contents):
                shape = [len(fact.contents or ())] * len(fact.dims)
                data[name] = onnx.helper.make_tensor(name, fact.dtype, shape, fact.contents or [])
        domain, op_type = domain_of(node), _SAME_RULE.get(node.op_type, node.op_type)
        proto = onnx.helper.make_node(op_type, names, outputs, domain=domain)
        proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        if op_type == "STFT" and "onesided" not in node.attributes:
            # Before onnx 1.24, its rule takes 0 for the default, where the standard has 1.
            proto.attribute.append(onnx.helper.make_attribute("onesided", 1))
        if (opset := self.model.opset_imports.get(node.domain)) is None:
            return []
        try:
            schema = onnx.defs.get_schema(op_type, opset, domain)
            if not schema.has_type_and_shape_inference_function:
                return _by_constraints(schema, inputs)
            imports = [onnx.helper.make_opsetid(domain, opset)]
            found = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=imports
            )
        except _INFERENCE_ERRORS:
            return []
        return [_from_type(found.get(name)) for name in outputs]

    def _operands(self, op: Op, node: ir.Node, read: _core.Node) -> list[_Operand]:
        operands: list[_Operand] = []
        for index, value in enumerate(given_inputs(node, read)):
            fact, argument = self[value], op.schema.inputs[op.argument_index(index)]
            extents = fact.contents if argument.is_size else fact.dims
            if extents is None and not argument.is_size and argument.rank is not None:
                extents = [None] * argument.rank
            operands.append(None if value is None else (int(fact.dtype or 0), extents))
        return operands

    def shape_rule(self, op: Op, node: ir.Node) -> _core.Inference | None:
        """Applies the op's shape rule to the node. Returns None if an input's rank is unknown."""
        read = read_node(op, node)
        return _apply_rule(read, self._operands(op, node, read))

    def _of_op(self, op: Op, node: ir.Node) -> list[ValueInfo]:
        read = read_node(op, node)
        operands = self._operands(op, node, read)
        is_typed = all(each[0] for each in operands if each)
        if (result := _apply_rule(read, operands)) is None:
            signature = read.match_signature([each and (each[0], []) for each in operands])
            dtypes = op.schema.signatures[signature][len(op.schema.inputs) :]
            return [ValueInfo(ir.DataType(dtype)) for dtype in dtypes] if is_typed else []
        extents = [(each and each[1]) or [] for each in operands]
        tape = result.steps

        def name(step: int) -> Any:
            code, a, b, *_ = tape[step]
            return extents[a][b] if code in (_EXTENT, _SIZE_VALUE) else None

        return [
            ValueInfo(
                ir.DataType(dtype) if is_typed else None,
                list(map(_more_informative, known, map(name, steps))),
            )
            for dtype, steps, known in result.outputs
        ]

    def _of_call(self, function: ir.Function, node: ir.Node) -> list[ValueInfo]:
        if function in self._open_calls:
            return []
        for formal, actual in itertools.zip_longest(function.inputs, node.inputs):
            if formal is not None:
                self._facts[formal] = self[actual]
        self._open_calls.append(function)
        list(self.walk(function))
        self._open_calls.pop()
        return [self[value] for value in function.outputs]


def _apply_rule(read: _core.Node, operands: list[_Operand]) -> _core.Inference | None:
    if any(each and each[1] is None for each in operands):
        return None
    return read.infer(
        [x and (x[0], [n if isinstance(n, int) else None for n in x[1] or ()]) for x in operands]
    )


def counters_of(shapes: _core.Inference) -> dict[int, int]:
    """Maps each output with a data-dependent first extent to the output that holds that extent."""
    tape = shapes.steps
    firsts = {index: tape[steps[0]] for index, (_, steps, _) in enumerate(shapes.outputs) if steps}
    return {index: step[2] for index, step in firsts.items() if step[0] == _COUNTED}


def _by_constraints(schema: onnx.defs.OpSchema, inputs: list[ValueInfo]) -> list[ValueInfo]:
    """Infers types for a node without a rule, from the inputs with the same type constraint."""
    dtypes = {
        formal.type_str: fact.dtype
        for formal, fact in zip(schema.inputs, inputs, strict=False)
        if fact.dtype
    }
    return [ValueInfo(dtypes.get(formal.type_str)) for formal in schema.outputs]


def _more_informative(first: Any, second: Any) -> Any:
    """Returns the more informative of two descriptions of one extent."""

    def worth(dim: Any) -> int:
        return 0 if dim is None else 1 if _is_unnamed(dim) else 2 if isinstance(dim, str) else 3

    return max(first, second, key=worth)


def _common(a: ValueInfo, b: ValueInfo) -> ValueInfo:
    if a.dims is None or b.dims is None or a.rank != b.rank:
        return ValueInfo(a.dtype)
    return ValueInfo(a.dtype, [x if x == y else None for x, y in zip(a.dims, b.dims, strict=True)])


def _from_type(proto: onnx.TypeProto | None) -> ValueInfo:
    if proto is None or not proto.tensor_type.elem_type:
        return ValueInfo()
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    return ValueInfo(ir.DataType(proto.tensor_type.elem_type), _dims_of(shape))
