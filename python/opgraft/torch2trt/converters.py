"""The registry of converters, and the context that they are called with."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from opgraft._core import Error
from opgraft.plugin.recording import Recorder
from opgraft.pytorch.interception import Place


@dataclasses.dataclass
class ConversionContext:
    network: Recorder
    method_str: str
    method_args: tuple[Any, ...]
    method_kwargs: dict[str, Any]
    method_return: Any


Converter = TypeVar("Converter", bound=Callable[[ConversionContext], Any])
CONVERTERS: dict[str, Callable[[ConversionContext], Any]] = {}


def tensorrt_converter(method: str, *, enabled: bool = True) -> Callable[[Converter], Converter]:
    """Registers a converter for the calls of `method`, such as "torch.Tensor.flip"."""
    if enabled:
        _locate(method)

    def register(converter: Converter) -> Converter:
        if enabled:
            CONVERTERS[method] = converter
        return converter

    return register


def _locate(method: str) -> tuple[Any, str]:
    try:
        path, _, name = method.rpartition(".")
        owner = pkgutil.resolve_name(path)
        if callable(getattr(owner, name)):
            return owner, name
    except (AttributeError, ImportError, ValueError):
        pass
    raise Error(f"a converter needs the full name of a function or a method, got {method!r}")


def converted_places() -> list[Place]:
    return [Place(*_locate(method), method) for method in CONVERTERS]
