"""A workload of `opgraft bench`."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opgraft.base.op import Op

Sets = Sequence[Sequence[Any]]  # Several sets of inputs, which a benchmark rotates through.


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    op: Op
    make_inputs: Callable[[torch.dtype, str, int], tuple[torch.Tensor, ...]]
    """Fresh random inputs of a type on a device. The number is added to each spatial extent."""
    peer: Callable[..., torch.Tensor]
    """PyTorch's own op. Like ours, it is called with the inputs and then `arguments`."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu", "cuda")
    peer_name: str = "PyTorch"
    is_capturable: bool = True
    peer_is_capturable: bool = True
    peer_is_compilable: bool = True
    gpu_peers: Callable[[Sets], Mapping[str, Callable[..., Any]]] = lambda sets: {}
    """Those of other projects that are installed, made ready for these inputs."""
    ours: Callable[..., torch.Tensor] | None = None
    """If the op does not take the inputs as they are."""


def if_installed(module: str, name: str) -> Callable[[Sets], dict[str, Callable[..., Any]]]:
    """For `gpu_peers`."""
    project = module.partition(".")[0]

    def find(sets: Sets) -> dict[str, Callable[..., Any]]:
        if importlib.util.find_spec(project) is None:
            return {}
        return {project: getattr(importlib.import_module(module), name)}

    return find
