"""Lets `torch.export` pass `torch._shape_as_tensor`, which models have for the legacy exporter."""

import contextlib

import torch
from torch._subclasses.fake_tensor import is_fake

from opgraft.pytorch.interception import Call, Place, intercepted


def shapes_as_tensors() -> contextlib.AbstractContextManager[None]:
    return intercepted([Place(torch, "_shape_as_tensor", "_shape_as_tensor")], _shape)


def _shape(call: Call) -> torch.Tensor:
    """PyTorch's kernel writes the sizes to memory, which a fake tensor does not have."""
    [x] = (*call.args, *call.kwargs.values())
    return torch.tensor(list(x.shape), dtype=torch.int64) if is_fake(x) else call.run()
