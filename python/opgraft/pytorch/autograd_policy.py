"""Keeps a grafted model trainable in every way that the original is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from opgraft.base.mappings import Inexact
from opgraft.pytorch.arguments import tensors_in
from opgraft.pytorch.autocast import autocast_device
from opgraft.pytorch.interception import Call
from opgraft.pytorch.reference import recomputed_gradients
from opgraft.pytorch.tracing_state import is_in_any_export, is_traced


def check_autograd() -> None:
    """Raises `Inexact` where only the original call gives the right derivatives."""
    if is_traced():
        return
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise Inexact("torch.func and forward-mode derivatives need the original")
    # A checkpoint repeats its calls in the backward pass, where nothing replaces them, and both
    # runs must save the same tensors. It shows itself by its hooks for saved tensors.
    if torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(False):
        raise Inexact("a checkpoint would recompute it with the original")


def run_replacement(run: Callable[[], Any]) -> Any:
    """Runs a replacement, which saves copies of the tensors that its backward pass needs.

    An op needs all of its inputs for that. The original may have needed fewer, so the model may go
    on to overwrite them.
    """
    if is_traced() or not torch.is_grad_enabled():
        return run()
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return run()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return run()


def needs_gradient(call: Call) -> bool:
    """Whether a backward pass may follow. None follows in an exported model."""
    if not torch.is_grad_enabled() or is_in_any_export():
        return False
    return any(x.requires_grad for x in tensors_in((call.args, call.kwargs)))


def run_keeping_backward(call: Call, run: Callable[[], Any]) -> Any:
    """Runs a replacement, whose gradients come from the original's own backward pass.

    That pass needs what the original's forward pass saves, so it repeats the original first.
    """
    arguments, results = (call.args, call.kwargs), []
    device = autocast_device(call)
    autocast = (device or "cpu", torch.get_autocast_dtype(device or "cpu"), device is not None)
    template = _with_tensors(arguments, [torch.empty(0)] * len(tensors_in(arguments)))

    def replacement() -> tuple[torch.Tensor, ...]:
        results.append(run())
        return tuple(tensors_in(results[0]))

    original = call.original  # Not `call`, which would keep the arguments alive.

    def repeat(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = _with_tensors(template, tensors)
        with torch.autocast(*autocast):
            return tensors_in(original(*args, **kwargs))

    inputs = tensors_in(arguments)
    outputs = run_replacement(lambda: _ThroughOriginal.apply(replacement, repeat, *inputs))
    return _with_tensors(results.pop(), outputs)


class _ThroughOriginal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replacement: Any, repeat: Any, *tensors: torch.Tensor) -> Any:
        ctx.repeat = repeat
        ctx.save_for_backward(*tensors)
        return replacement()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        return None, None, *recomputed_gradients(ctx.repeat, ctx.saved_tensors, needed, grads)


def _with_tensors(tree: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), tree)
