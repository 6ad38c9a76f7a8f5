"""What tracing records: a function's steps on one device, with sizes as SymPy expressions."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.pytorch.randomness import is_random

# The arguments that some operators write to, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_OBSERVED = ("running_min", "running_max", "scale", "zero_point")
_ALWAYS_UPDATES = ("aten::batch_norm_update_stats", "aten::batch_norm_gather_stats")

Architectures = Sequence[int | str] | None
Layout = tuple[torch.dtype, tuple[sympy.Expr, ...], tuple[sympy.Expr, ...], sympy.Expr, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    """The name of its variable in the generated code."""
    dtype: torch.dtype
    sizes: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr
    """From the start of its storage, in elements."""
    storage: int
    """A number that it shares with its views."""
    storage_bytes: sympy.Expr
    is_contiguous: bool

    @property
    def layout(self) -> Layout:
        return self.dtype, self.sizes, self.strides, self.offset, self.storage

    @property
    def bytes(self) -> sympy.Expr:
        return sympy.Mul(*self.sizes, self.dtype.itemsize)


class Constant(NamedTuple):
    """A tensor that the function takes from elsewhere than its arguments."""

    tensor: Tensor
    data: bytes


class Call(NamedTuple):
    """A call of one of PyTorch's operators, with a value for every argument of its schema."""

    operator: torch._ops.OpOverload
    arguments: dict[str, Any]
    result: Any
    place: str
    """The file and line of the user's code that made the call."""
    guards: list[sympy.Basic]
    """Those that the operator's own shape function made."""

    @property
    def written(self) -> list[Tensor]:
        parameters = self.operator._schema.arguments
        names = [x.name for x in parameters if x.alias_info and x.alias_info.is_write]
        operator = self.operator._schema.name
        is_training = self.arguments.get("training") or self.arguments.get("use_input_stats")
        updates = is_training or operator.startswith(_ALWAYS_UPDATES)
        if updates and not operator.endswith("_functional"):  # That returns the new statistics.
            names += _STATISTICS
        if operator == "aten::fused_moving_avg_obs_fake_quant":
            names += _OBSERVED
        return tensors_in([self.arguments.get(name) for name in names])

    @property
    def is_random(self) -> bool:
        return is_random(self.operator, self.arguments)

    def allocates(self, result: Tensor) -> bool:
        return all(result.storage != x.storage for x in tensors_in(self.arguments))


class Config(NamedTuple):
    """One way to launch a Triton kernel: a configuration of its autotuner, or the only way."""

    origin: Any
    """The `triton.Config`, if there is one."""
    arguments: dict[str, Any]
    options: dict[str, Any]
    """For the compiler, such as num_warps."""
    grid: tuple[sympy.Expr, ...]
    strides: frozenset[str]
    """The arguments that the function took from `Tensor.stride`."""


class Variant(NamedTuple):
    """A configuration, compiled for some promises about its arguments."""

    config: int
    types: dict[str, str]
    """Triton's type of each argument that is passed at launch."""
    constants: dict[str, Any]
    promises: list[str]
    """The arguments that are multiples of 16, or addresses that are."""
    conditions: list[sympy.Basic]
    """When the constants have the right values."""
    binaries: list[Any]
    """A `triton.compiler.CompiledKernel` for each architecture."""


@dataclasses.dataclass
class Launch:
    kernel: Any
    """The `triton.JITFunction`."""
    autotuner: Any
    configs: list[Config]
    """The first is the default."""
    place: str
    variants: list[Variant] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.kernel.__name__)

    @property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(tensors_in([config.arguments for config in self.configs])))


@dataclasses.dataclass
class Program:
    device: str
    inputs: list[Tensor]
    constants: list[Constant]
    steps: list[Call | Launch]
    result: list[Any]
    """The leaves of what the function returned."""
    structure: pytree.TreeSpec
    bounds: dict[int, sympy.Expr]
    """For each output whose first extent depends on the data, the most that it can be."""
    extents: dict[sympy.Symbol, tuple[int, int]]
    """The input and the axis that each symbol stands for."""
    attributes: dict[sympy.Symbol, str]
    """The attributes that are symbolic. Each of the others must keep the example's value."""
    examples: dict[sympy.Symbol, sympy.Expr]
    guards: list[sympy.Basic]
    """The conditions under which the function takes these steps."""
    read_only: dict[int, str]
    """The storages of the inputs and the constants, each with what to call it in an error."""
    libraries: dict[torch._ops.OpOverload, str]
    """The files that register the operators which are not PyTorch's own."""
    outside_tensors: list[weakref.ref[torch.Tensor]]
    """The real tensors whose values the program holds."""

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(self.result)

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def random_call(self) -> Call | None:
        return next((call for call in self.calls if call.is_random), None)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def check_writes(self, step: Call | Launch, written: list[Tensor]) -> None:
        writer = step.name if isinstance(step, Launch) else step.operator.name()
        for x in (x for x in written if x.storage in self.read_only):
            is_input = any(x.storage == each.storage for each in self.inputs)
            advice = "clone it" if is_input else "clone it, or put a module in eval() mode"
            place, what = step.place and f"{step.place}: ", self.read_only[x.storage]
            raise Error(f"{place}{writer} writes to {what}, which an op must not: {advice}")


def symbols_in(value: Any) -> set[sympy.Symbol]:
    expressions = (x for x in pytree.tree_leaves(value) if isinstance(x, sympy.Basic))
    return {symbol for x in expressions for symbol in x.free_symbols}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []
    )
