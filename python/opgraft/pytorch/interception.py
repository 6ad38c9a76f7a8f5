"""Leads one thread's calls of chosen Python functions elsewhere, for a while."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from opgraft._core import Error

_one_at_a_time = threading.RLock()  # Or two threads would restore each other's patches.


class Place(NamedTuple):
    """An attribute that holds a function."""

    owner: Any
    name: str
    key: Any


class Call(NamedTuple):
    key: Any
    site: tuple[str, int] | None
    original: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.original(*self.args, **self.kwargs)


@contextlib.contextmanager
def intercepted(places: Iterable[Place], handle: Callable[[Call], Any]) -> Iterator[None]:
    """Gives `handle` the outermost calls. Everything is put back afterwards."""
    listening = {threading.get_ident()}

    def stand_in(key: Any, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if (thread := threading.get_ident()) not in listening:
                return original(*args, **kwargs)
            listening.clear()
            try:
                return handle(Call(key, _site(), original, args, kwargs))
            finally:
                listening.add(thread)

        return call

    with _one_at_a_time, contextlib.ExitStack() as patches:
        patches.callback(listening.clear)  # For anyone who has kept a stand-in.
        for owner, name, key in places:
            patch: Any = stand_in(key, getattr(owner, name))
            if isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod):
                patch = staticmethod(patch)
            try:
                patches.enter_context(mock.patch.object(owner, name, patch))
            except (AttributeError, TypeError) as error:
                raise Error(f"the calls of {key} cannot be intercepted: {error}") from None
        yield


def _site() -> tuple[str, int] | None:
    frame = sys._getframe(2)
    # Module.__call__ reaches `forward` from another line while it is traced.
    if frame.f_globals.get("__name__") == "torch.nn.modules.module":
        return None
    return frame.f_code.co_filename, frame.f_lineno
