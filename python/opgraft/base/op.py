"""The Python class of an op, and the registry of loaded ops.

Each name has one `Op` object, which runs the library that was loaded last.
"""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from opgraft import _core
from opgraft._core import Error
from opgraft.base.mappings import (
    CallMappings,
    CallMatch,
    FunctionMapping,
    NetworkMapping,
    NodeMapping,
)

if TYPE_CHECKING:
    import numpy as np
    import onnx_ir as ir

OpType = TypeVar("OpType", bound="Op")


class OpName(NamedTuple):
    domain: str
    name: str
    version: int = 1

    @property
    def qualified(self) -> str:
        return f"{self.domain}::{self.name}" if self.domain else self.name

    @property
    def versioned(self) -> str:
        """The name in Python and PyTorch."""
        return self.name if self.version == 1 else f"{self.name}_v{self.version}"

    @property
    def spelled(self) -> str:
        """A unique name without spaces, such as "demo::gamma_v2"."""
        return self._replace(name=self.versioned).qualified

    def __str__(self) -> str:
        return self.qualified + ("" if self.version == 1 else f" version {self.version}")


class Op:
    """An op. Call it on torch tensors: the inputs, then the attributes, by position or by name."""

    schema: _core.Schema
    library_path: Path
    reference: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None
    backward_takes_outputs = False
    non_differentiable: Sequence[str] = ()
    """The inputs to which the op's own backward pass gives no gradient, on purpose."""
    lowering: Callable[..., Any] | None = None
    torch_call: Callable[..., Any] | None = None
    torch_call_in_place: Callable[..., Any] | None = None
    example_shapes: Sequence[Sequence[int]] = ()
    """Input shapes that the op accepts, for when `verify`, `check` and `selftest` find none."""
    example_attributes: Mapping[str, Any] = types.MappingProxyType({})
    """Values for the attributes that have no default, with which `check` and `selftest` call it."""
    equal_axes: Sequence[Sequence[tuple[int, int]]] = ()
    """Pairs of (input, axis) that `verify` keeps equal, though the shape rule does not ask it."""
    value_ranges: Mapping[str, Sequence[float]] = types.MappingProxyType({})
    """The least and the greatest value that `verify` may put into an input, by its name."""
    attribute_choices: Mapping[str, Sequence[Any]] = types.MappingProxyType({})
    """The only values that `verify` tries for an attribute, unless it is told others."""
    attributes_that_skip_writes: Sequence[str] = ()
    """Attributes that can leave part of an output unwritten. Comparisons use their defaults."""
    random_call: str | None = None
    """The operator by which the op draws random numbers, if it does."""
    successor_of = ""
    """The op that used to have this one's mappings. In `ops=`, its name still selects them."""

    def __init__(self, name: OpName) -> None:
        self.name = name
        # What `replaces_node` and `replaces_call` have attached.
        self.attached_nodes: dict[tuple[str, str], NodeMapping] = {}
        self.attached_calls: dict[Any, Callable[..., CallMatch]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.torch_call is None:
            raise Error(f"{self.name}: calling an op needs PyTorch: import torch first")
        return self.torch_call(*args, **kwargs)

    @property
    def aliases(self) -> dict[int, int]:
        """Maps each output that aliases an input to that input."""
        inputs = (output.aliased_input for output in self.schema.outputs)
        return {output: index for output, index in enumerate(inputs) if index is not None}

    def in_place(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the op, which writes each aliased output into its input and returns that."""
        if self.torch_call_in_place is None:
            cause = "import torch first" if self.aliases else "its schema declares no alias"
            raise Error(f"{self.name}: cannot run in place: {cause}")
        return self.torch_call_in_place(*args, **kwargs)

    def argument_index(self, index: int) -> int:
        """Returns the index of an input's schema argument. A variadic argument takes the rest."""
        return min(index, len(self.schema.inputs) - 1)

    def is_size_input(self, index: int) -> bool:
        return self.schema.inputs[self.argument_index(index)].is_size

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        """Makes random inputs meaningful, in place: for example, valid boxes or indices."""

    def lower(
        self, graph: Any, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]
    ) -> Sequence[ir.Value] | None:
        """Adds the op's standard ONNX form to a `Builder`, or returns None if it has none."""
        outputs = self.lowering and self.lowering(graph, inputs, attributes)
        return outputs if outputs is None or isinstance(outputs, list | tuple) else [outputs]

    def node_mappings(self) -> Sequence[NodeMapping]:
        """The ONNX nodes that `opgraft graft` may replace with this op."""
        return list(self.attached_nodes.values())

    def network_mappings(self) -> Sequence[NetworkMapping]:
        """The kinds of network that `opgraft graft` may rewrite as a whole, with this op."""
        return ()

    def call_mappings(self) -> CallMappings:
        """The PyTorch calls that `opgraft.graft` may replace with this op."""
        return self.attached_calls

    def function_mappings(self) -> Sequence[FunctionMapping]:
        """The kinds of function in a model's own code that `opgraft.graft` may replace."""
        return ()

    def padding_rules(self) -> Mapping[str, Callable[..., Any]]:
        """How calls of this op, or of those that it replaces, run on padded tensors."""
        return {}

    def __reduce__(self) -> tuple[Callable[[OpName], Op], tuple[OpName]]:
        return require, (self.name,)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


_ops: dict[OpName, Op] = {}
_listeners: list[Callable[[Op], None]] = []
_lock = threading.RLock()


def declare(kind: type[OpType], name: OpName) -> OpType:
    """Registers an instance of an `Op` subclass for a name, before a library defines that op."""
    op = _ops[name] = kind(name)
    return op


def define(schema: _core.Schema, library_path: Path) -> Op:
    """Binds the op of this name to a library's schema, and notifies the listeners."""
    name = OpName(schema.domain, schema.name, schema.version)
    with _lock:
        op = _ops.get(name) or declare(Op, name)
        if getattr(op, "library_path", None) != library_path:
            op.schema, op.library_path = schema, library_path
            for follower in _listeners:
                follower(op)
    return op


def follow(follower: Callable[[Op], None]) -> None:
    """Calls `follower` on each loaded op, and from now on whenever an op is (re)defined."""
    with _lock:
        _listeners.append(follower)
        for op in loaded_ops():
            follower(op)


def loaded_ops() -> list[Op]:
    return [op for op in list(_ops.values()) if hasattr(op, "schema")]


def find(name: OpName) -> Op | None:
    op = _ops.get(name)
    return op if hasattr(op, "schema") else None


def require(name: OpName) -> Op:
    if op := find(name):
        return op
    raise Error(f"{name} is not loaded: pass its library or source to opgraft.load first")
