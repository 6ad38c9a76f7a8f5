"""Redirects the calls that one thread makes to chosen Python functions.

Python has no hook for the call of a plain function, so the attribute that holds it is replaced by a
wrapper while any thread intercepts it. The wrapper asks the calling thread what to do, so threads
run side by side, and those that intercept nothing reach the original function.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from opgraft._core import Error

_Attribute = tuple[int, str]  # The id of its owner, and its name.
_INHERITED = object()


class Place(NamedTuple):
    """An attribute that holds a function. `key` tells the handler which function was called."""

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


@dataclasses.dataclass
class _Interception:
    keys: dict[_Attribute, Any]
    handle: Callable[[Call], Any]
    is_handling: bool = False


class _Thread(threading.local):
    interceptions: tuple["_Interception", ...] = ()  # The innermost comes first.


@dataclasses.dataclass
class _Wrapped:
    replaced: Any
    """What the owner's own `__dict__` held, or `_INHERITED`."""
    users: int = 0


_thread = _Thread()
_wrapped: dict[_Attribute, _Wrapped] = {}
# Guards `_wrapped`. It is never held while a model runs, and a fork waits until it is free.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def intercepted(places: Iterable[Place], handle: Callable[[Call], Any]) -> Iterator[None]:
    """Passes this thread's calls to `handle`, except those that `handle` itself makes."""
    outer = _thread.interceptions
    keys = {}
    with contextlib.ExitStack() as cleanup:
        for place in places:
            _wrap(place)
            cleanup.callback(_unwrap, place)
            keys[id(place.owner), place.name] = place.key
        cleanup.callback(setattr, _thread, "interceptions", outer)
        _thread.interceptions = (_Interception(keys, handle), *outer)
        yield


def original_of(value: Any) -> Any:
    """Returns the original function behind an attribute, even while a thread intercepts it."""
    function = value.__func__ if type(value) is staticmethod else value
    while type(function) is FunctionType and function.__globals__ is globals():
        if not hasattr(function, "__wrapped__"):
            break
        function = function.__wrapped__
    return function


def _wrap(place: Place) -> None:
    owner, name, attribute = place.owner, place.name, (id(place.owner), place.name)
    with _lock:
        if attribute not in _wrapped:
            replaced = getattr(owner, "__dict__", {}).get(name, _INHERITED)
            wrapper: Any = _make_wrapper(attribute, getattr(owner, name))
            is_static = isinstance(
                inspect.getattr_static(owner, name, None), staticmethod | classmethod
            )
            try:
                setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
            except (AttributeError, TypeError) as error:
                raise Error(f"the calls of {place.key} cannot be intercepted: {error}") from None
            _wrapped[attribute] = _Wrapped(replaced)
        _wrapped[attribute].users += 1


def _unwrap(place: Place) -> None:
    attribute = id(place.owner), place.name
    with _lock:
        _wrapped[attribute].users -= 1
        if _wrapped[attribute].users > 0:
            return
        if (replaced := _wrapped.pop(attribute).replaced) is _INHERITED:
            delattr(place.owner, place.name)
        else:
            setattr(place.owner, place.name, replaced)


def _make_wrapper(attribute: _Attribute, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        waiting = [x for x in _thread.interceptions if attribute in x.keys and not x.is_handling]
        if not waiting:
            return original(*args, **kwargs)
        # An outer interception gets the call if the inner one decides to run it.
        inner, onward = waiting[0], wrapper if waiting[1:] else original
        inner.is_handling = True
        try:
            return inner.handle(Call(inner.keys[attribute], _site(), onward, args, kwargs))
        finally:
            inner.is_handling = False

    return wrapper


def _site() -> tuple[str, int] | None:
    """The file and the line of the intercepted call."""
    frame = sys._getframe(2)
    # Module.__call__ reaches `forward` from another line while it is traced.
    if frame.f_globals.get("__name__") == "torch.nn.modules.module":
        return None
    return frame.f_code.co_filename, frame.f_lineno
