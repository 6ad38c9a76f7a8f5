"""Keeps a grafted model trainable in every way that the original is."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from opgraft.base.mappings import Inexact


def check_autograd() -> None:
    """Raises `Inexact` where only the original call gives the right derivatives."""
    if _is_traced():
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
    if _is_traced() or not torch.is_grad_enabled():
        return run()
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return run()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        return run()


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
