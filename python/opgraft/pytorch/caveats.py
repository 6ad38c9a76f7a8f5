"""Lets a module say that it runs differently while it is exported.

An export is otherwise trusted on its own example. With such a module, the model runs on the
example both ways, and the results must agree.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence

import torch

from opgraft._core import Error
from opgraft.base.accuracy import KERNEL_BOUNDS, relative_error
from opgraft.pytorch.calling import Example
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.outputs import output_arrays
from opgraft.pytorch.tracing_state import is_in_any_export

_noted: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("caveats", default=None)
_is_rehearsal = contextvars.ContextVar("is_rehearsal", default=False)


def runs_as_exported() -> bool:
    if is_in_any_export():
        return True
    return not torch.compiler.is_compiling() and _is_rehearsal.get()


def note_caveat(text: str) -> None:
    """`text` says what differs, and what the user can do about it."""
    if (noted := _noted.get()) is not None and text not in noted:
        noted.append(text)


@contextlib.contextmanager
def collected_caveats() -> Iterator[list[str]]:
    token = _noted.set(noted := list[str]())
    try:
        yield noted
    finally:
        _noted.reset(token)


def rehearse(model: torch.nn.Module, example: Example, caveats: Sequence[str]) -> None:
    """Raises if the two ways differ. An output may have more rows as exported, with a warning."""
    results = []
    for is_rehearsal in (False, True):
        token = _is_rehearsal.set(is_rehearsal)
        try:
            with state_kept(model):
                results.append(output_arrays(example.run(model)))
        finally:
            _is_rehearsal.reset(token)
    reasons = "; ".join(caveats)
    for index, (wanted, found) in enumerate(zip(*results, strict=True)):
        is_longer = found.ndim > 0 and len(found) > len(wanted)
        if is_longer:
            warnings.warn(f"output {index} has more rows than in PyTorch: {reasons}", stacklevel=2)
        error = relative_error(found[: len(wanted)] if is_longer else found, wanted)
        if error > KERNEL_BOUNDS.get(wanted.dtype.name, 0):
            raise Error(
                f"the export is wrong on its example, by {error:.1e} in output {index}: {reasons}"
            )
