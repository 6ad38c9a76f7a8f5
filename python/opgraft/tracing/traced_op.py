"""The op of a traced function. It is called as the function is, and has it as its reference."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import sympy
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.pytorch.tracing_state import is_exporting
from opgraft.tracing.index_inputs import IndexInputs
from opgraft.tracing.operators import is_builtin
from opgraft.tracing.program import Program, Tensor
from opgraft.tracing.signature import Signature
from opgraft.tracing.state import State
from opgraft.tracing.structure import tensors_of
from opgraft.tracing.weights import Weights


class TracedOp(Op):
    needs_libtorch: str | None
    """Why the op's library needs libtorch, or None if it does not."""
    _signature: Signature
    _result: list[Any]
    _structure: pytree.TreeSpec
    _weights: Weights
    _indices: IndexInputs
    _needs_positive_definite: bool

    @classmethod
    def adopt(cls, op: Op, signature: Signature, programs: Sequence[Program]) -> "TracedOp":
        """Changes the op's class, since a name has one `Op` for as long as the process lives."""
        op.__class__ = cls
        self, first = cast(TracedOp, op), programs[0]
        self._signature, self._result, self._structure = signature, first.result, first.structure
        self._weights = Weights(x for program in programs for x in program.outside_tensors)
        self.example_shapes = [tuple(leaf.example.shape) for leaf in signature.inputs]
        self.attribute_choices = {
            leaf.name: [leaf.example]
            for leaf in signature.attributes
            if not all(_is_free(leaf.name, program) for program in programs)
        }
        self.random_call = call.operator.name() if (call := first.random_call) else None
        self._needs_positive_definite = any("cholesky" in x.operator.name() for x in first.calls)
        is_aten = all(is_builtin(x.operator) for x in first.calls)
        self.equal_axes = () if is_aten else _equal_axes(self.example_shapes)
        checks_indices = is_aten and not first.launches
        self._indices = IndexInputs([] if checks_indices else [x.example for x in signature.inputs])
        self.value_ranges = {
            signature.inputs[position].name: (float(example.min()), float(example.max()))
            for position, (example, _) in self._indices.found.items()
        }
        return self

    def refine_example(self, arrays: list[np.ndarray]) -> None:
        self._indices.refine(arrays)
        for x in arrays if self._needs_positive_definite else ():
            if x.ndim > 1 and x.shape[-1] == x.shape[-2] and x.dtype.kind == "f":
                root = np.tanh(np.nan_to_num(x))
                x[...] = root @ root.swapaxes(-1, -2) + x.shape[-1] * np.eye(x.shape[-1])

    def __call__(self, *args: Any, tactic: int | None = None, **kwargs: Any) -> Any:
        """Takes the function's arguments, and returns what it returns."""
        try:
            inputs, attributes = self._signature.split(args, kwargs)
            if not torch.compiler.is_dynamo_compiling():
                self._weights.check()
        except Error as error:
            raise Error(f"{self.name}: {error}") from None
        if tactic is not None:
            attributes["tactic"] = tactic
        result = super().__call__(*inputs, **attributes)
        outputs = iter(result if isinstance(result, tuple) else [result])
        leaves = [next(outputs) if isinstance(x, Tensor) else x for x in self._result]
        return pytree.tree_unflatten(leaves, self._structure)


def _equal_axes(shapes: Sequence[Sequence[int]]) -> list[list[tuple[int, int]]]:
    """Another project's C++ may need sizes to be equal that its shape function does not compare.
    So pairs each axis with one of an earlier input that it equals, at the same index if it can."""
    pairs = []
    for index, shape in enumerate(shapes):
        earlier = [(i, a) for i in range(index) for a in range(len(shapes[i]))]
        for axis, size in enumerate(shape):
            equal = [(i, a) for i, a in earlier if shapes[i][a] == size]
            if leaders := [x for x in equal if x[1] == axis] or equal:
                pairs.append([leaders[0], (index, axis)])
    return pairs


def _is_free(attribute: str, program: Program) -> bool:
    """Whether `verify` may try other values: the attribute is symbolic, and no guard pins it."""
    symbols = [symbol for symbol, name in program.attributes.items() if name == attribute]
    equalities = (guard for guard in program.guards if isinstance(guard, sympy.Eq))
    return bool(symbols) and not any(guard.free_symbols == set(symbols) for guard in equalities)


def reference_of(
    function: Callable[..., Any], signature: Signature, program: Program, is_given: bool
) -> Callable[..., Any]:
    """Adapts a function with the traced one's arguments to the calling convention of a reference.

    `verify` calls a reference on the CPU in float64. The traced function gets the example's types
    and device back if it is tied to them: by constants, by Triton kernels or by 16-bit rounding.
    """
    is_tied = not is_given and bool(program.constants or program.launches)
    home = signature.inputs[0].example.device if is_tied else None
    if not is_given and program.launches:
        home = torch.device("cuda")

    def reference(*tensors: torch.Tensor, **attributes: Any) -> tuple[torch.Tensor, ...]:
        if program.launches and not is_given and is_exporting():
            raise Error("a Triton kernel has no form in ONNX: pass reference= to from_torch")
        values = dict(attributes)
        for leaf, x in zip(signature.inputs, tensors, strict=True):
            keeps_type = is_tied or (not is_given and leaf.example.itemsize < 4)
            # The function was traced on contiguous inputs, and Triton kernels often rely on that.
            values[leaf.name] = x.to(home, leaf.example.dtype if keeps_type else None).contiguous()
        # An exporter calls it on fake tensors, which the function might store.
        with State(function).restored() if is_fake(tensors[0]) else contextlib.nullcontext():
            result = signature.call(function, values)
        device = tensors[0].device
        outputs = [x.to(device) for x in tensors_of(result)]
        counts = [
            outputs[i].new_full((), outputs[i].shape[0], dtype=torch.int32) for i in program.bounds
        ]
        return (*outputs, *counts)

    return reference
