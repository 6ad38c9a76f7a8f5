"""opgraft.graft: redirects a PyTorch model's calls of standard functions to ops.

Calls are replaced as they happen, and nothing is traced. So the model keeps its control flow, its
dynamic shapes and its state_dict, and every exporter takes it as before.
"""

import contextlib
import copy
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opgraft._core import Error
from opgraft.base.accuracy import MODEL_BOUNDS, relative_error
from opgraft.base.graft_policy import Decision, Policy
from opgraft.base.mappings import Advice, Inexact, leave
from opgraft.base.op import loaded_ops
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.autograd_policy import check_autograd, run_replacement
from opgraft.pytorch.interception import Call, Place, intercepted, original_of
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.recognition import bind, check_equivalence, find_candidates, settings_of

TARGETS = ("pytorch", "tensorrt", "onnxruntime")
Functions = Mapping[Callable[..., Any], Callable[..., Any]]


def graft(
    model: torch.nn.Module,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str = "pytorch",
    ops: Sequence[str] | None = None,
    functions: Functions | None = None,
) -> torch.nn.Module:
    """Returns a grafted model that shares `model`'s weights. `model` is not modified.

    `target` decides which calls are worth replacing, unless `ops` names the ops to use.
    `functions` maps functions or methods of yours to ops, or to functions that call ops.
    One run on `args` checks those, and leaves its decisions in the result's `graft_report`.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"graft takes an nn.Module, got {type(model).__name__}")
    candidates = [op for op in loaded_ops() if op.call_mappings() or op.function_mappings()]
    policy = Policy(target, TARGETS, ops, candidates)
    grafted = copy.copy(model)
    inner = _rebound(vars(model).get("forward"), model, grafted)
    swaps = _Swaps(policy, {original_of(k): x for k, x in (functions or {}).items()}, model)
    forward = functools.partial(_forward, swaps, inner)
    vars(grafted)["forward"] = functools.update_wrapper(forward, model.forward)

    with state_kept(model, grafted), swaps.noting() as decisions:
        copies = cloned((as_tuple(args), kwargs or {}))
        grafted(*copies[0], **copies[1])
    for function in swaps.functions:
        if not any(each.source == _name(function) for each in decisions):
            raise Error(
                f"the model never called {_name(function)} on args, or did so through a "
                "reference that cannot be replaced, such as a closure's"
            )
    vars(grafted)["graft_report"] = decisions
    return grafted


def maybe_grafted(model: Any, args: Any, option: bool | Mapping[str, Any], **defaults: Any) -> Any:
    """Implements the `graft=` argument of `export` and `compile`."""
    if isinstance(option, Mapping):
        return graft(model, args, **{**defaults, **option})
    if not isinstance(option, bool):
        raise Error(f"graft must be a bool or a dict of opgraft.graft's options, got {option!r}")
    return graft(model, args, **defaults) if option else model


def _forward(swaps: "_Swaps", inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _StockCalls(swaps):
        if not swaps.functions and not swaps.lookalikes:
            return inner(*args, **kwargs)
        with intercepted(swaps.places(), swaps.call_own):
            return inner(*args, **kwargs)


def _rebound(forward: Any, model: torch.nn.Module, twin: torch.nn.Module) -> Callable[..., Any]:
    """Returns the model's `forward` with `twin` as its `self`, so that it follows twin's mode."""
    if forward is None:
        return functools.partial(type(model).forward, twin)
    if inspect.ismethod(forward) and forward.__self__ is model:
        return functools.partial(forward.__func__, twin)
    if isinstance(forward, functools.partial):
        args = [twin if each is model else each for each in forward.args]
        if forward.func is _forward:  # The model has been grafted before.
            args[1] = _rebound(args[1], model, twin)
        return functools.partial(forward.func, *args, **forward.keywords)
    return forward  # type: ignore[no-any-return]


def _name(function: Any) -> str:
    return str(getattr(function, "name", None) or getattr(function, "__name__", function))


class _Swaps:
    """The replacements of one grafted model, and the decisions made for them."""

    def __init__(self, policy: Policy, functions: Functions, model: torch.nn.Module) -> None:
        self.policy, self.functions, self._model = policy, functions, model
        self.decisions: list[Decision] | None = None
        self._places: list[Place] | None = None
        self.stock = _stock_mappings()
        # The model's own functions whose parameters match an op's function mapping.
        self.lookalikes = {k: x for k, x in find_candidates(model).items() if k not in functions}
        self._proven: set[tuple[Any, ...]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_places": None, "stock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, stock=_stock_mappings())

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Decision]]:
        self.decisions = []
        yield self.decisions
        self.decisions = None
        # Functions that were never replaced need not be intercepted.
        self.lookalikes = {key: self.lookalikes[key] for key, *_ in self._proven}
        self._places = None

    def note(self, function: Any, replacement: Any, advice: Advice) -> None:
        if self.decisions is not None:
            ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
            frames = [each for each, _ in traceback.walk_stack(sys._getframe())]
            users = (each for each in frames if not each.f_code.co_filename.startswith(ours))
            frame = next(users, frames[-1])  # Code from a prompt or `python -c` has no file.
            where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self.decisions.append(Decision(where, _name(function), _name(replacement), *advice))

    def places(self) -> list[Place]:
        if self._places is None:
            functions = (*self.functions, *self.lookalikes)
            self._places = [x for each in functions for x in _places_of(each, self._model)]
        return self._places

    def call_own(self, call: Call) -> Any:
        if call.key in self.lookalikes:
            return self._call_lookalike(call)
        replacement = self.functions[call.key]
        if self.decisions is not None:
            args, kwargs = cloned((call.args, call.kwargs))
            _compare(call.key, replacement(*args, **kwargs), expected := call.run())
            self.note(call.key, replacement, Advice(True, "it was asked for"))
            return expected
        try:
            check_autograd()
        except Inexact:
            return call.run()
        return run_replacement(lambda: replacement(*call.args, **call.kwargs))

    def _call_lookalike(self, call: Call) -> Any:
        op, mapping = self.lookalikes[call.key]
        arguments = bind(call).arguments
        claim = (call.key, *settings_of(arguments))
        try:
            check_autograd()
            match = mapping.convert(arguments)
            _check_device(op.schema.devices, tensors_in(arguments)[0].device.type)
            advice = self.policy.decide(op, match.advice)
            if advice.take and claim not in self._proven:
                if self.decisions is None:
                    raise Inexact("it was not compared with the op on such arguments")
                with torch._C.DisableTorchFunction():
                    check_equivalence(call, mapping)
                self._proven.add(claim)
        except Inexact as reason:
            advice = leave(str(reason))
        if advice.take:
            try:
                result = run_replacement(match.run)
            except Error as refusal:
                advice = leave(str(refusal))
        self.note(call.key, op, advice)
        return result if advice.take else call.run()


def _check_device(devices: Sequence[str], device: str) -> None:
    if device not in devices:
        raise Inexact(f"the op has no {device} kernel")
    if torch.is_autocast_enabled(device):
        raise Inexact("autocast would choose its types")


def _stock_mappings() -> dict[Any, Any]:
    """Collects the ops' call mappings, with their devices: torch.compile cannot trace a schema."""
    return {
        function: (op, tuple(op.schema.devices), convert)
        for op in loaded_ops()
        for key, convert in op.call_mappings().items()
        if (function := _torch_op(key) if isinstance(key, str) else key) is not None
    }


def _torch_op(name: str) -> Any:
    """Returns a torch.ops entry, or None if its package is not imported, so it cannot be called."""
    namespace, _, op_name = name.partition("::")
    return getattr(getattr(torch.ops, namespace), op_name, None)


class _StockCalls(TorchFunctionMode):
    def __init__(self, swaps: _Swaps) -> None:
        super().__init__()
        self.swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.swaps.stock:
            return func(*args, **kwargs)
        op, devices, convert = self.swaps.stock[func]
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        try:
            _check_device(devices, tensors[0].device.type if tensors else "cpu")
            check_autograd()
            match = convert(*args, **kwargs)
            advice = self.swaps.policy.decide(op, match.advice)
        except Inexact as reason:
            advice = leave(str(reason))
        if advice.take:
            try:
                result = run_replacement(match.run)
            except Error as refusal:  # The original then takes the call, or raises its own error.
                advice = leave(str(refusal))
        self.swaps.note(func, op, advice)
        return result if advice.take else func(*args, **kwargs)


def _places_of(function: Any, model: torch.nn.Module) -> list[Place]:
    """Returns each attribute through which the model may reach the function."""
    # A bound method, such as the `apply` of an autograd.Function, which may be written in C.
    if inspect.ismethod(function) or inspect.isclass(getattr(function, "__self__", None)):
        return [Place(function.__self__, function.__name__, function)]
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    owners = [*sys.modules.values(), *classes, *model.modules()]
    return [
        Place(owner, name, function)
        for owner in {id(each): each for each in owners}.values()
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if original_of(value) is function
    ]


def _compare(function: Any, found: Any, expected: Any) -> None:
    ours, theirs = tensors_in(found), tensors_in(expected)
    if len(ours) != len(theirs):
        raise Error(f"{_name(function)} returns {len(theirs)} tensors, its replacement {len(ours)}")
    for index, (a, b) in enumerate(zip(map(to_numpy, ours), map(to_numpy, theirs), strict=True)):
        error = relative_error(a, b)
        if a.dtype != b.dtype or error > MODEL_BOUNDS.get(b.dtype.name, 0):
            raise Error(
                f"output {index} of {_name(function)} is {b.dtype} {list(b.shape)}, but its "
                f"replacement returns {a.dtype} {list(a.shape)} "
                f"with a relative error of {error:.1e}"
            )
