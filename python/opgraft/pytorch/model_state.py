"""Lets opgraft run a user's model without leaving a trace in it."""

import collections
import contextlib
import dataclasses
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

# Few models write to their parameters, so the parameters of a larger model are not copied.
_MAX_PARAMETER_BYTES = 256 << 20
_CONTAINERS = (dict, list, set, collections.deque)
_SCALARS = {type(None), bool, int, float, str}


class Snapshot:
    """The attributes of all submodules, modes included, and the values of their tensors."""

    def __init__(self, *models: torch.nn.Module) -> None:
        found = {id(each): each for model in models for each in model.modules()}
        # A lazy module initialises itself in its first run, which cannot be undone.
        modules = [x for x in found.values() if not any(map(is_lazy, _own_tensors(x)))]
        self._containers: list[tuple[str, Any, Any]] = []
        tensors: dict[int, tuple[str, torch.Tensor]] = {}
        seen: set[int] = set()
        names = {type(module).__module__ for module in modules}
        files = {name for name in names if not name.startswith("torch.")}
        for module in modules:
            for label, value in _contents(type(module).__name__, vars(module), seen, files):
                if _is_plain_tensor(value):
                    tensors[id(value)] = (label, value)
                elif isinstance(value, _CONTAINERS):
                    # A plain copy, since a subclass may be read-only or need arguments.
                    saved = dict(value.items()) if isinstance(value, dict) else list(value)
                    self._containers.append((label, value, saved))
        weights = {id(x): x.nbytes for _, x in tensors.values() if type(x) is torch.nn.Parameter}
        skipped = weights if sum(weights.values()) > _MAX_PARAMETER_BYTES else {}
        self._tensors = [
            (name, x, x.detach(), x.detach().clone(), _version(x))
            for key, (name, x) in tensors.items()
            if key not in skipped
        ]

    def changes(self) -> list[str]:
        """Names what has been assigned or written since, even if it got the same value."""
        names = [
            name
            for name, tensor, _, saved, version in self._tensors
            if _version(tensor) != version or not _same_values(tensor, saved)
        ]
        for label, container, saved in self._containers:
            now, before = dict(_items(container)), dict(_items(saved))
            keys = (key for key in {**before, **now} if now.get(key) is not before.get(key))
            names += [_joined(label, key) for key in keys]
        return list(dict.fromkeys(names))

    def restore(self) -> None:
        for _, container, saved in self._containers:
            if isinstance(container, dict):
                # Never emptied, since another thread may be running the model.
                for key in container.keys() - saved.keys():
                    del container[key]
                for key, value in saved.items():
                    if key not in container or container[key] is not value:
                        container[key] = value
            elif list(map(id, container)) != list(map(id, saved)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)
        for _, tensor, memory, saved, _ in self._tensors:
            if not _same_values(tensor, saved):
                # Through `data`, so that a backward pass which is waiting stays valid.
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = memory.data.copy_(saved) if memory.is_contiguous() else saved


@contextlib.contextmanager
def state_kept(*models: torch.nn.Module) -> Iterator[Snapshot]:
    """Turns gradients off. On exit, restores the models and the random number generators."""
    snapshot = Snapshot(*models)
    try:
        with torch.no_grad(), random_state_kept():
            yield snapshot
    finally:
        snapshot.restore()


def random_state_kept() -> contextlib.AbstractContextManager[None]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


def _own_tensors(module: torch.nn.Module) -> Iterator[Any]:
    return itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))


def _contents(label: str, value: Any, seen: set[int], files: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields the tensors and containers in `value`, at any depth, each with its name.

    It enters records, and objects whose class is defined in one of the model's own `files`. Other
    objects are not entered, since other threads may own them, as they do a logger.
    """
    is_record = isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))
    is_own = type(value).__module__ in files and not isinstance(value, torch.Tensor | tuple)
    if (is_record or is_own) and not isinstance(value, (torch.nn.Module, *_CONTAINERS)):
        value = getattr(value, "__dict__", None)
    if id(value) in seen or not isinstance(value, (torch.Tensor, tuple, *_CONTAINERS)):
        return
    seen.add(id(value))
    yield label, value
    for key, each in [] if isinstance(value, torch.Tensor) else _items(value):
        if type(each) not in _SCALARS:
            yield from _contents(_joined(label, key), each, seen, files)


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _joined(label: str, key: Any) -> str:
    is_named = isinstance(key, str) and key not in ("_buffers", "_parameters")
    return f"{label}.{key}" if is_named else label


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not (
        value.layout != torch.strided or value.is_meta or value.is_nested or value.is_quantized
    )


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.itemsize == 1:  # PyTorch cannot compare its 4-bit types.
        a, b = a.view(torch.uint8), b.view(torch.uint8)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
