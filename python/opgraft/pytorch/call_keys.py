"""The ways to name a function for `graft`, and the ways in which a model may reach it.

A torch.ops entry is known by its name, since its objects cannot be pickled. PyTorch reports each
call of one, or of a tensor's method, to a `TorchFunctionMode`. Any other function is found in the
attributes that hold it.
"""

import inspect
import sys
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.pytorch.interception import Place, original_of
from opgraft.pytorch.schema import qualified_name

# Where PyTorch keeps the functions that call ATen's op of the same name.
_ATEN_BINDINGS = ("_VariableFunctions", "TensorBase", "_nn", "_linalg", "_fft", "_special")
_FX_GLOBALS = vars(torch.fx._symbolic_trace)


def key_of(function: Any) -> Any:
    """Returns "ns::name" or "ns::name.overload" for a torch.ops entry, and else the function."""
    if isinstance(function, torch.library.CustomOpDef):
        function = function._opoverload
    if isinstance(function, OpOverloadPacket):
        return function._qualified_op_name
    if isinstance(function, OpOverload):
        return f"{function._schema.name}.{function._overloadname}"
    if isinstance(function, Op):
        return qualified_name(function.name)
    if isinstance(function, str):
        name = function.removeprefix("torch.ops.")
        return name if "::" in name else name.replace(".", "::", 1)
    if is_autograd_function(function):
        return function.apply
    return original_of(function)


def check_key(key: Any) -> None:
    if isinstance(key, str) and not callables_of(key):
        raise Error(f"torch.ops has no entry {key!r}: expected a name such as 'torchvision::nms'")
    if not isinstance(key, str) and not callable(key):
        raise Error(f"expected a function or the name of a torch.ops entry, got {key!r}")


def never_called(key: Any) -> Error:
    if issubclass(kind := key if inspect.isclass(key) else type(key), torch.nn.Module):
        return Error(
            f"expected a function, got the module {kind.__name__}: name {kind.__name__}.forward, "
            "whose replacement gets the module first"
        )
    return Error(
        f"the model never called {name_of(key)} on args, or did so where it cannot be replaced: "
        "through a closure's reference, in TorchScript or inside another op"
    )


def name_of(function: Any) -> str:
    if isinstance(function, str):
        return function.removesuffix(".default")
    if is_autograd_function(owner := getattr(function, "__self__", None)):
        return f"{owner.__name__}.{function.__name__}"  # type: ignore[union-attr]
    name = getattr(function, "name", None)
    return str(name if name and not callable(name) else getattr(function, "__name__", function))


def reaches_the_mode(key: Any) -> bool:
    return isinstance(key, str) or getattr(torch.Tensor, getattr(key, "__name__", ""), None) is key


def keeps_backward(key: Any, replacement: Any) -> bool:
    """Whether gradients should come from the original, which has a backward pass of its own."""
    if isinstance(key, str):
        return not (isinstance(replacement, Op) and replacement.backward)
    return is_autograd_function(getattr(key, "__self__", None))


def is_autograd_function(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, torch.autograd.Function)


def callables_of(key: Any) -> dict[Any, bool]:
    """Returns what a `TorchFunctionMode` may get for a call of `key`, each with whether it may
    also mean another overload. An entry whose package is not imported has none."""
    if not isinstance(key, str):
        return {key: False}
    namespace, _, rest = key.partition("::")
    name, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace, None), name, None) if name else None
    if not isinstance(packet, OpOverloadPacket) or overload not in ("", *packet.overloads()):
        return {}
    homes = [getattr(torch._C, each) for each in _ATEN_BINDINGS] if namespace == "aten" else []
    shared = [packet, *filter(callable, (getattr(home, name, None) for home in homes))]
    overloads = [getattr(packet, each) for each in packet.overloads() if overload in ("", each)]
    is_ambiguous = len(overloads) < len(packet.overloads())
    return {**dict.fromkeys(shared, is_ambiguous), **dict.fromkeys(overloads, False)}


def selects_overload(key: str, args: Any, kwargs: Any) -> bool:
    """Whether the arguments select the overload that `key` names."""
    name, _, overload = key.partition(".")
    try:
        return bool(torch._C._jit_resolve_packet(name, *args, **kwargs) == overload)
    except RuntimeError:  # They fit no overload, as the original will report.
        return False


def places_of(function: Any, modules: Sequence[torch.nn.Module]) -> list[Place]:
    """Returns each attribute through which the modules may reach the function."""
    classes = {kind for module in modules for kind in type(module).__mro__}
    owners = [*sys.modules.values(), *classes, *modules, _defining_class(function)]
    owners += filter(None, map(_unlisted_globals, classes))
    # Each access to a method, such as an autograd.Function's `apply`, makes a new object.
    is_bound = inspect.ismethod(function) or inspect.isclass(getattr(function, "__self__", None))
    places = [Place(function.__self__, function.__name__, function)] if is_bound else []
    return places + [
        Place(owner, name, function)
        for owner in {id(each): each for each in owners}.values()
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if (held := _held_in(value)) is function
        or (is_bound and type(held) is type(function) and held == function)
    ]


class _Globals:
    """Gives the variables of code that is no imported module, as under `runpy`, as attributes."""


# One owner for each namespace, since the wrappers of an attribute are counted by its owner.
_unlisted: "weakref.WeakValueDictionary[int, _Globals]" = weakref.WeakValueDictionary()


def _unlisted_globals(kind: type) -> _Globals | None:
    names = getattr(original_of(vars(kind).get("forward")), "__globals__", None)
    if names is None or getattr(sys.modules.get(names.get("__name__")), "__dict__", None) is names:
        return None
    owner = _Globals()
    owner.__dict__ = names
    return _unlisted.setdefault(id(names), owner)


def _held_in(value: Any) -> Any:
    """During an export, a function that is marked with `torch.fx.wrap` is inside FX's wrapper."""
    if type(held := original_of(value)) is FunctionType and held.__globals__ is _FX_GLOBALS:
        return original_of(getattr(held, "__wrapped__", held))
    return held


def _defining_class(function: Any) -> Any:
    owner = sys.modules.get(getattr(function, "__module__", ""))
    for name in getattr(function, "__qualname__", "").split(".")[:-1]:
        owner = getattr(owner, name, None)
    return owner
