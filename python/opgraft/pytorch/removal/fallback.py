"""`fallback=True`: turns calls into ops through `from_torch`, all in one library."""

import functools
import hashlib
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.pytorch.fake import example_value
from opgraft.pytorch.outputs import as_real
from opgraft.pytorch.removal.calls import Call, traced_arguments

_DOMAIN_PREFIX = "fallback_"
_UNKNOWN_SIZE = 3  # The example for a size that depends on the data.
# The module with `from_torch_together`. Its layer is above this one, so the package hands it in.
tracing: Any = None


def is_fallback(op: Op) -> bool:
    return re.fullmatch(f"{_DOMAIN_PREFIX}[0-9a-f]{{12}}", op.name.domain) is not None


def needs_functional_graph(name: str, call: Call) -> bool:
    """An op neither writes to its inputs nor returns views, and ignores a region of autocast.

    A norm's schema does not say that it writes to its statistics.
    """
    parameters = getattr(getattr(call.target, "_schema", None), "arguments", ())
    has_aliases = any(x.alias_info or x.name == "running_mean" for x in parameters)
    return has_aliases or not name.startswith("/")


class Fallback:
    """A call as a function of real tensors alone, with its other arguments fixed."""

    def __init__(self, call: Call) -> None:
        if not isinstance(call.target, torch._ops.OpOverload):
            raise Error("it is not an operator on tensors")
        self._operator = call.target
        self._leaves, self._structure = pytree.tree_flatten(traced_arguments(call))
        if any(isinstance(x, torch.SymFloat | torch.SymBool) for x in self._leaves):
            raise Error("it takes a number that is computed at run time")
        self._varying = [i for i, x in enumerate(self._leaves) if _varies(x)]
        results, self._form = pytree.tree_flatten_with_path(call.meta.get("val"))
        getters = (x for x in call.users if x.target is operator.getitem and x.users)
        picked: list[Any] = [pytree.SequenceKey(x.args[1]) for x in getters]  # type: ignore[arg-type]
        self._used = [
            index
            for index, (path, result) in enumerate(results)
            if isinstance(result, torch.Tensor) and (not picked or path[0] in picked)
        ]
        if not self._used:
            raise Error("it returns no tensor")
        self._results = [result for _, result in results]
        described = list(map(_described, self._leaves))
        self.key = repr((str(self._operator), described, self._structure, self._used))
        self.stem = re.sub(r"\W+", "_", self._operator._schema.name.partition("::")[2]).strip("_")

    def request(self) -> dict[str, Any]:
        """Returns the arguments for `from_torch`."""
        forms = [_input_form(self._leaves[index]) for index in self._varying]
        forms = forms or [((1,), torch.float32)]
        examples = [torch.zeros(list(map(_example, shape)), dtype=dtype) for shape, dtype in forms]
        axes = [
            {axis: Dim.AUTO for axis, size in enumerate(shape) if not isinstance(size, int)}
            for shape, _ in forms
        ]
        return {
            "function": self._function,
            "args": examples,
            "dynamic_shapes": (tuple(axes),),
            # A result that is longer, which few operators can give, is an error at run time.
            "bound": lambda *inputs: sum(x.numel() for x in inputs),
        }

    def _function(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves: list[Any] = [
            inputs[0].device if isinstance(x, torch.device) else x for x in self._leaves
        ]
        for index, x in zip(self._varying, inputs, strict=False):
            if isinstance(leaves[index], torch.SymInt):
                leaves[index] = x.shape[0]
            else:
                leaves[index] = torch.view_as_complex(x) if leaves[index].is_complex() else x
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        results = pytree.tree_leaves(self._operator(*args, **kwargs))
        return tuple(as_real(results[index]) for index in self._used)

    def call(self, op: Op, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the operator's arguments, and returns its results, or None for an unused one."""
        leaves = pytree.tree_leaves((args, kwargs))
        device = self._results[self._used[0]].device
        inputs = [
            # An op's attributes are constants, so a size travels as the length of a tensor.
            as_real(x) if isinstance(x, torch.Tensor) else torch.zeros(x, device=device)
            for x in (leaves[index] for index in self._varying)
        ]
        results: list[Any] = [None] * len(self._results)
        outputs = op(*inputs or [torch.zeros(1, device=device)])
        for index, y in zip(self._used, outputs, strict=True):
            results[index] = torch.view_as_complex(y) if self._results[index].is_complex() else y
        return pytree.tree_unflatten(results, self._form)


def _varies(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | torch.SymInt)


def _input_form(leaf: Any) -> tuple[tuple[Any, ...], torch.dtype]:
    if isinstance(leaf, torch.SymInt):
        return (leaf,), torch.float32
    return ((*leaf.shape, 2) if leaf.is_complex() else tuple(leaf.shape)), leaf.dtype.to_real()


def _example(size: Any) -> int:
    if (known := example_value(size)) is not None:
        return known
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _UNKNOWN_SIZE)))


def _described(leaf: Any) -> Any:
    if not _varies(leaf):
        return None if isinstance(leaf, torch.device) else leaf
    shape, _ = _input_form(leaf)
    return getattr(leaf, "dtype", "size"), [(isinstance(x, int), _example(x)) for x in shape]


def make_ops(
    calls: Mapping[str, Call],
) -> tuple[dict[str, tuple[Op, Callable[..., Any]]], dict[str, str]]:
    """Returns each call's op and its replacement, and the reasons why the others have none.

    Equal calls share an op. The names depend on the calls alone, so the build cache serves a
    second export, and two models never give one name to different ops.
    """
    fallbacks, failures = {}, {}
    for tag, call in calls.items():
        try:
            fallbacks[tag] = Fallback(call)
        except Error as error:
            failures[tag] = str(error)
    distinct = {each.key: each for each in fallbacks.values()}
    domain = _DOMAIN_PREFIX + hashlib.sha256(repr(list(distinct)).encode()).hexdigest()[:12]
    names = {key: f"{domain}::{x.stem}_{i}" for i, (key, x) in enumerate(distinct.items())}
    ops = tracing.from_torch_together({names[key]: x.request() for key, x in distinct.items()})
    made: dict[str, tuple[Op, Callable[..., Any]]] = {}
    for tag, each in fallbacks.items():
        if isinstance(op := ops[names[each.key]], Error):
            failures[tag] = str(op)
        else:
            made[tag] = op, functools.partial(each.call, op)
    return made, failures
