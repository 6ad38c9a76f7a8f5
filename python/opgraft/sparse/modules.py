"""The containers, and the modules that only pass sparse tensors on."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opgraft._core import Error
from opgraft.sparse.core import SparseConvTensor


class SparseModule(nn.Module):
    """`SparseSequential` gives such a module the sparse tensor, and any other only its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: nn.Module) -> bool:
    """Whether the module takes a sparse tensor."""
    return isinstance(module, SparseModule | _OnFeatures)


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(nn.Identity):
    pass


Identity = SparseIdentity


class SparseSequential(SparseModule):
    """Takes modules, one ordered dict of them, or modules by name."""

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise Error(f"there is a module named {name!r} already")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not is_spconv_module(module):
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """In spconv this frees a buffer. Here there is none."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        return x


class JoinTable(SparseModule):
    """Concatenates the channels of tensors that have the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        joined = input[0].replace_feature(torch.cat([each.features for each in input], 1))
        return functools.reduce(lambda x, y: x.combined_with(y, x.features), input[1:], joined)


class AddTable(SparseModule):
    """Adds tensors that have the same sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return functools.reduce(operator.add, input)


class ConcatTable(SparseModule):
    """Gives its input to each of its modules, and returns their results as a list."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: SparseConvTensor) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]
