"""The function behind `lib.op(...)`, which converts the arguments for the torch.library op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import profiler

from opgraft import _core
from opgraft._core import Error
from opgraft.pytorch import schema as torch_schema


def make_call_wrapper(
    schema: _core.Schema, overload: Any, traced_overload: Any, shortcut: Any
) -> Callable[..., Any]:
    """Returns the wrapper. torch.compile traces it, so its closure holds only plain values."""
    num_inputs = len(schema.inputs)
    names = [each.name for each in schema.inputs] + [each.name for each in schema.attributes]
    sizes = [argument.name for argument in schema.inputs if argument.is_size]
    weights = [attribute.name for attribute in schema.attributes if attribute.kind == "weights"]
    text_lists = [each.name for each in schema.attributes if torch_schema.is_text_list(each)]
    op_name = schema.qualified_name

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= num_inputs and not weights and traced_overload is None:
            is_watched = torch.compiler.is_compiling() or profiler._is_profiler_enabled
            return (overload if is_watched else shortcut)(*args, **kwargs)
        if len(args) > len(names) or any(name in kwargs for name in names[: len(args)]):
            raise Error(f"{op_name}: takes ({', '.join(names)}), each at most once")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        is_traced = traced_overload is not None and torch.jit.is_tracing()
        for name in weights if is_traced else weights + sizes:
            if hasattr(given.get(name), "tolist"):
                given[name] = given[name].reshape(-1).tolist()
        if not is_traced:
            return overload(**given)
        for name in sizes + text_lists:
            if given.get(name) is not None:
                given[name] = (_size_tensor if name in sizes else _text_form)(given[name])
        return traced_overload(**given)

    return call


def _size_tensor(size: Sequence[Any] | torch.Tensor) -> torch.Tensor:
    if isinstance(size, torch.Tensor):
        return size
    return torch.stack([each if torch.is_tensor(each) else torch.full((), each) for each in size])


def _text_form(items: Sequence[str | bool]) -> str:
    def spelled(item: str | bool) -> str:
        if not isinstance(item, str):
            return str(int(item))
        return '"' + item.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "[" + ",".join(map(spelled, items)) + "]"
