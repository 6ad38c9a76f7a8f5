"""Converts between a PyTorch call's arguments and the flat list of inputs that a kernel takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opgraft import _core
from opgraft._core import Error

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Arguments:
    """An op's inputs, read once from its schema."""

    def __init__(self, schema: _core.Schema) -> None:
        inputs = schema.inputs
        self.op_name = schema.qualified_name
        self.names = [argument.name for argument in inputs]
        self.is_variadic = inputs[-1].variadic
        self.num_sizes = sum(argument.is_size for argument in inputs)
        self._num_plain = None if self.is_variadic or self.num_sizes else len(inputs)
        self._takes_channels_last = [argument.channels_last for argument in inputs]

    def split(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Splits arguments into tensors and sizes, with None for each that is omitted."""
        if len(args) == self._num_plain:
            return list(args), []
        padded = [*args, *[None] * (len(self.names) - len(args))]
        if self.is_variadic:
            if not padded[-1]:
                raise Error(f"{self.op_name}: {self.names[-1]} must hold a tensor, got none")
            return [*padded[:-1], *padded[-1]], []
        first_size = len(padded) - self.num_sizes
        return padded[:first_size], padded[first_size:]

    def join(self, tensors: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        if self.is_variadic:
            return [*tensors[: len(self.names) - 1], list(tensors[len(self.names) - 1 :])]
        return [*tensors, *sizes]

    def takes_channels_last(self, index: int) -> bool:
        return self._takes_channels_last[min(index, len(self.names) - 1)]

    def device_of(self, tensors: Sequence[torch.Tensor | None]) -> torch.device:
        device = None
        for index, tensor in enumerate(tensors):
            if tensor is None:
                continue
            if device is None:
                device, first = tensor.device, index
            elif tensor.device != device:
                name = self.names[min(index, len(self.names) - 1)]
                raise Error(
                    f"{self.op_name}: {name} must be on {device}, as {self.names[first]} is, "
                    f"got {tensor.device}"
                )
        return device or torch.device("cpu")

    def runs_channels_last(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        """Whether to run channels-last. The first input that supports that layout decides."""
        for index, tensor in enumerate(tensors):
            if tensor is not None and self.takes_channels_last(index):
                layout = _CHANNELS_LAST.get(tensor.dim())
                return bool(
                    layout
                    and not tensor.is_contiguous()
                    and tensor.is_contiguous(memory_format=layout)
                )
        return False


def dense(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Returns a contiguous tensor, with the channels last in memory if asked."""
    if channels_last and tensor.dim() > 2:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor.contiguous()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def as_tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def one_or_tuple(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def cloned(tree: Any) -> Any:
    """Clones every tensor in a pytree, for a call that may modify its arguments."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)
