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

from opgraft._core import Error
from opgraft.base.graft_policy import Choices, Decision, Policy
from opgraft.base.graft_search import choose_by_timing
from opgraft.base.mappings import Advice, CallMatch, Inexact, leave
from opgraft.base.op import Op, loaded_ops
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in
from opgraft.pytorch.autocast import ResultTypes, promoted, with_types
from opgraft.pytorch.autograd_policy import check_autograd, needs_gradient, run_replacement
from opgraft.pytorch.call_keys import (
    check_key,
    keeps_backward,
    key_of,
    name_of,
    never_called,
    places_of,
    reaches_the_mode,
)
from opgraft.pytorch.eager_timing import time_eagerly
from opgraft.pytorch.interception import Call, Place, intercepted
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.own_replacement import OwnReplacement
from opgraft.pytorch.recognition import (
    bind,
    check_equivalence,
    find_candidates,
    find_known,
    settings_of,
)
from opgraft.pytorch.stock_calls import Handler, Routes, StockCalls
from opgraft.pytorch.torchvision_forms import exportable_torchvision
from opgraft.pytorch.tracing_state import is_in_any_export, is_traced

TARGETS = ("pytorch", "tensorrt", "onnxruntime")
_MEASURE_THE_FILE = "run opgraft graft --measure on the ONNX file"
_IN_INFERENCE = "the original still runs where a gradient is recorded"
_IF_LARGER = "outside an export, the original still runs at this small size"
_PACKAGES = Path(torch.__file__).parents[1]
# A decision names the innermost line outside of these.
_LIBRARIES = (
    f"{_PACKAGES}/torch/",
    f"{_PACKAGES}/torchvision/ops/",
    f"{Path(__file__).parents[1]}/",
    "<",
)
Functions = Mapping[Any, Callable[..., Any]]


def graft(
    model: torch.nn.Module,
    args: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    target: str = "pytorch",
    ops: Sequence[str] | None = None,
    functions: Functions | None = None,
    measure: bool = False,
) -> torch.nn.Module:
    """Returns a grafted model that shares `model`'s weights. `model` is not modified.

    `target` decides which calls are worth replacing, unless `ops` names the ops to use.
    `functions` maps functions, methods, autograd Functions or torch.ops entries to ops, or to
    functions that call ops.
    One run on `args` checks those, and leaves its decisions in the result's `graft_report`.
    `measure` times the model on `args`, and makes an optional replacement only if it is faster.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"graft takes an nn.Module, got {type(model).__name__}")
    candidates = [op for op in loaded_ops() if op.call_mappings() or op.function_mappings()]
    example = (as_tuple(args), kwargs or {})

    def grafted_with(choices: Choices | None) -> torch.nn.Module:
        policy = Policy(target, TARGETS, ops, candidates, choices)
        return _grafted(model, example, policy, functions or {})

    if not measure:
        return grafted_with(None)
    if ops is not None:
        raise Error("ops leaves nothing for measure to decide")
    if target != "pytorch":
        raise Error(f"measure times PyTorch, got the target {target!r}: {_MEASURE_THE_FILE}")
    return grafted_with(
        choose_by_timing(lambda x: functools.partial(time_eagerly, model, grafted_with(x), example))
    )


def graft_where_needed(model: torch.nn.Module, example: Any, target: str) -> torch.nn.Module:
    """Replaces only the calls that the target lacks or gets wrong, and none for speed."""
    candidates = [op for op in loaded_ops() if op.call_mappings()]
    choices = Choices({}, rest=leave("it is not in the way"))
    return _grafted(model, example, Policy(target, TARGETS, None, candidates, choices), {})


def _grafted(
    model: torch.nn.Module, example: Any, policy: Policy, functions: Functions
) -> torch.nn.Module:
    grafted = copy.copy(model)
    inner = _rebound(vars(model).get("forward"), model, grafted)
    swaps = _Swaps(policy, functions, model, grafted)
    forward = functools.partial(_forward, swaps, inner)
    vars(grafted)["forward"] = functools.update_wrapper(forward, model.forward)

    with state_kept(model, grafted), swaps.noting() as decisions:
        copies = cloned(example)
        grafted(*copies[0], **copies[1])
    for function in swaps.functions:
        if not any(each.source == name_of(function) for each in decisions):
            raise never_called(function)
    # Watching for calls costs time too.
    are_all_optional = policy.is_for_eager_speed and not any(x.attached_calls for x in loaded_ops())
    if are_all_optional and not swaps.functions and not swaps.has_large_call:
        swaps.idle_up_to = _elements(example)
    vars(grafted)["graft_report"] = decisions
    return grafted


def maybe_grafted(model: Any, args: Any, option: bool | Mapping[str, Any], **defaults: Any) -> Any:
    """Implements the `graft=` argument of `export` and `compile`."""
    if isinstance(option, Mapping):
        if option.get("measure"):
            raise Error(f"measure times PyTorch, not an exported model: {_MEASURE_THE_FILE}")
        return graft(model, args, **{**defaults, **option})
    if not isinstance(option, bool):
        raise Error(f"graft must be a bool or a dict of opgraft.graft's options, got {option!r}")
    return graft(model, args, **defaults) if option else model


def _forward(swaps: "_Swaps", inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    may_idle = swaps.idle_up_to >= 0 and not is_traced() and not _is_captured()
    if may_idle and _elements((args, kwargs)) <= swaps.idle_up_to:
        return inner(*args, **kwargs)
    with StockCalls(swaps.routes):
        if not swaps.wraps_functions and not swaps.lookalikes:
            return inner(*args, **kwargs)
        with intercepted(swaps.places(), swaps.call_own), exportable_torchvision():
            return inner(*args, **kwargs)


def _is_captured() -> bool:
    """Whether a CUDA graph is being captured, whose replays spend no time on the host."""
    return (
        not is_traced() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def _elements(arguments: Any) -> int:
    return sum(x.numel() for x in tensors_in(arguments))


def _rebound(forward: Any, model: torch.nn.Module, twin: torch.nn.Module) -> Callable[..., Any]:
    """Returns the model's `forward` with `twin` as its `self`, so that it follows twin's mode."""
    if forward is None:
        return functools.partial(type(model).forward, twin)
    if inspect.ismethod(forward) and forward.__self__ is model:
        return functools.partial(forward.__func__, twin)
    if isinstance(forward, functools.partial):
        args = [twin if each is model else each for each in forward.args]
        if forward.func is _forward:  # The model has been grafted before.
            args[:2] = copy.copy(args[0]), _rebound(args[1], model, twin)
            args[0].twin = twin
        return functools.partial(forward.func, *args, **forward.keywords)
    return forward  # type: ignore[no-any-return]


class _Swaps:
    """The replacements of one grafted model, and the decisions made for them."""

    idle_up_to = -1
    """On arguments of at most so many elements, no call is worth replacing."""
    has_large_call = False

    def __init__(
        self, policy: Policy, functions: Functions, model: torch.nn.Module, twin: torch.nn.Module
    ) -> None:
        self.policy, self._model, self.twin = policy, model, twin
        self.functions = {}
        for function, replacement in functions.items():
            check_key(key := key_of(function))
            if not callable(replacement):
                raise Error(f"{name_of(key)} must map to an op or a function, got {replacement!r}")
            self.functions[key] = OwnReplacement(replacement, keeps_backward(key, replacement))
        self.decisions: list[Decision] | None = None
        # The model's own functions whose parameters match an op's function mapping.
        # The known ones are in the way of an export. In PyTorch, the calls inside them are swapped.
        candidates = find_candidates(model) | ({} if policy.is_for_eager_speed else find_known())
        self.lookalikes = {k: x for k, x in candidates.items() if k not in self.functions}
        self._proven: set[tuple[Any, ...]] = set()
        self._start_caches()

    def _start_caches(self) -> None:
        """Sets up all that cannot be pickled."""
        self._places: list[Place] | None = None
        self._result_types = ResultTypes()
        names = list(filter(reaches_the_mode, self.functions))
        self.wraps_functions = len(names) < len(self.functions)
        handlers: list[tuple[Any, Handler]] = [(name, self.call_own) for name in names]
        for op in reversed(loaded_ops()):
            devices = tuple(op.schema.devices)  # torch.compile cannot trace a schema.
            for function, convert in op.call_mappings().items():
                match = functools.partial(_spread, convert)
                handle = functools.partial(self.call_op, op, devices, match)
                handlers.append((key_of(function), handle))
        self.routes = Routes(handlers)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_places": None, "_result_types": None, "routes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"twin": state["_model"], **state})
        for key, each in self.functions.items():
            if not isinstance(each, OwnReplacement):  # The first release stored the function.
                self.functions[key] = OwnReplacement(each, keeps_backward(key, each))
        self._start_caches()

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
            frames = [each for each, _ in traceback.walk_stack(sys._getframe())]
            users = (each for each in frames if not each.f_code.co_filename.startswith(_LIBRARIES))
            frame = next(users, frames[-1])  # Code from a prompt or `python -c` has no file.
            where = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self.decisions.append(Decision(where, name_of(function), name_of(replacement), *advice))

    def places(self) -> list[Place]:
        if self._places is None:
            functions = [x for x in (*self.functions, *self.lookalikes) if not reaches_the_mode(x)]
            modules = [self.twin, *self._model.modules()]
            self._places = [x for each in functions for x in places_of(each, modules)]
        return self._places

    def call_own(self, call: Call) -> Any:
        if call.key in self.lookalikes:
            op = self.lookalikes[call.key][0]
            return self.call_op(op, op.schema.devices, self._match_lookalike, call)
        replacement = self.functions[call.key]
        if self.decisions is None:
            return replacement(call, self._result_types)
        expected = replacement.compare(call, self._result_types)
        self.note(call.key, replacement.function, Advice(True, "it was asked for"))
        return expected

    def _match_lookalike(self, call: Call) -> CallMatch:
        op, mapping = self.lookalikes[call.key]
        arguments = bind(call).arguments
        claim = (call.key, *settings_of(arguments))
        match = mapping.convert(arguments)
        if self.policy.decide(op, match.advice).take and claim not in self._proven:
            if self.decisions is None:
                raise Inexact("it was not compared with the op on such arguments")
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                check_equivalence(call, mapping)
            self._proven.add(claim)
        return match

    def call_op(
        self, op: Op, devices: Sequence[str], find_match: Callable[[Call], CallMatch], call: Call
    ) -> Any:
        """Makes the call with the op if a mapping finds a way, and the policy agrees."""
        is_for_speed, is_example = self._is_for_speed(op), self.decisions is not None
        # The op's gradient is its reference's, which is slower than the original's.
        if is_for_speed and not is_example and needs_gradient(call):
            return call.run()
        tensors = [x for x in (*call.args, *call.kwargs.values()) if isinstance(x, torch.Tensor)]
        device = tensors[0].device.type if tensors else "cpu"
        try:
            if device not in devices:
                raise Inexact(f"the op has no {device} kernel")
            check_autograd()
            types = self._result_types.of(call)
            match = find_match(promoted(call, types))
            advice = self.policy.decide(op, match.advice)
        except Inexact as reason:
            advice = leave(str(reason))
        if advice.take and is_for_speed:
            is_small = self._is_small(match)
            if is_example:  # The report also holds for larger calls, and for exports.
                self.has_large_call |= not is_small
                advice = Advice(True, f"{advice.why}; {_IF_LARGER if is_small else _IN_INFERENCE}")
            elif is_small:
                return call.run()
        if advice.take:
            try:
                result = with_types(run_replacement(match.run), types)
            except Error as refusal:  # The original then takes the call, or raises its own error.
                advice = leave(str(refusal))
        self.note(call.original, op, advice)
        return result if advice.take else call.run()

    def _is_for_speed(self, op: Op) -> bool:
        """Whether the op takes this call only to make it faster in PyTorch."""
        return self.policy.is_for_eager_speed and not op.attached_calls and not is_in_any_export()

    def _is_small(self, match: CallMatch) -> bool:
        is_measured = self.policy.choices is not None
        if is_measured or match.is_small is None or _is_captured():
            return False
        return match.is_small()


def _spread(convert: Callable[..., CallMatch], call: Call) -> CallMatch:
    return convert(*call.args, **call.kwargs)
