"""Finds a model's functions whose parameters match an op, and compares the two numerically."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch

from opgraft.base.accuracy import KERNEL_BOUNDS, MODEL_BOUNDS, relative_error
from opgraft.base.mappings import FunctionMapping, Inexact
from opgraft.base.op import Op, loaded_ops
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.call_keys import is_autograd_function
from opgraft.pytorch.interception import Call, original_of


def _functions_near(model: torch.nn.Module) -> Iterator[Any]:
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    files = {sys.modules.get(kind.__module__) for kind in classes}
    for owner in (*files, *classes, *model.modules()):
        for value in list(getattr(owner, "__dict__", {}).values()):
            function = original_of(value)
            if type(function) is FunctionType or _forward_of(function):
                yield function


def _forward_of(function: Any) -> Any:
    """If the function is the `apply` of an autograd Function, returns that one's `forward`."""
    is_apply = type(function) in (MethodType, BuiltinMethodType) and function.__name__ == "apply"
    return is_apply and is_autograd_function(function.__self__) and function.__self__.forward


def _parameters(function: Any) -> Sequence[str]:
    forward = _forward_of(function)
    if not (code := getattr(inspect.unwrap(forward or function), "__code__", None)):
        return ()
    first = 1 if forward else 0  # `apply` adds the context itself.
    return code.co_varnames[first : code.co_argcount + code.co_kwonlyargcount]  # type: ignore[no-any-return]


def find_candidates(model: torch.nn.Module) -> dict[Callable[..., Any], tuple[Op, FunctionMapping]]:
    mappings = [(op, each) for op in loaded_ops() for each in op.function_mappings()]
    parameters = {function: _parameters(function) for function in _functions_near(model)}
    return {
        function: (op, mapping)
        for function, names in parameters.items()
        for op, mapping in mappings
        if mapping.fits(names)
    }


def find_known() -> dict[Callable[..., Any], tuple[Op, FunctionMapping]]:
    """Returns the libraries' functions that mappings name, as far as they are imported."""
    return {
        original_of(function): (op, mapping)
        for op in loaded_ops()
        for mapping in op.function_mappings()
        if mapping.known
        and (function := getattr(sys.modules.get(mapping.known[0]), mapping.known[1], None))
    }


def bind(call: Call) -> inspect.BoundArguments:
    forward = _forward_of(call.key)
    function = functools.partial(forward, None) if forward else call.original
    bound = inspect.signature(function).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound


def settings_of(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns the arguments that may change the function's meaning. A check covers one set."""
    return tuple(
        value if isinstance(value, str | bool | float | torch.nn.Module) else value is None
        for value in arguments.values()
    )


def check_equivalence(call: Call, mapping: FunctionMapping) -> None:
    """Raises `Inexact` unless the function and the op agree on the mapping's test arguments."""
    given = bind(call).arguments
    _compare(call, mapping, mapping.probe(given), KERNEL_BOUNDS["float32"])
    if not mapping.compares_example:
        return
    own = {
        name: value.detach().to(torch.float32, copy=True)
        for name, value in given.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    _compare(call, mapping, own, MODEL_BOUNDS["float32"])


def _compare(
    call: Call, mapping: FunctionMapping, arguments: Mapping[str, Any], bound: float
) -> None:
    changed = bind(call)
    changed.arguments.update(arguments)
    try:
        found = mapping.convert(changed.arguments).run()
        expected = call.original(*changed.args, **changed.kwargs)
    except Exception as error:  # The function is the user's code.
        raise Inexact(f"it cannot be compared with the op: {error}") from error
    ours, theirs = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
    agree = functools.partial(_agree, bound=bound)
    if len(ours) != len(theirs) or not all(map(agree, ours, theirs)):
        raise Inexact("it has the op's parameters, but its results differ")


def _agree(found: torch.Tensor, expected: Any, bound: float) -> bool:
    if not isinstance(expected, torch.Tensor):
        return False
    if not found.is_floating_point():
        return found.dtype == expected.dtype and torch.equal(found, expected)
    return relative_error(to_numpy(found), to_numpy(expected)) <= bound
