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
    """Makes random inputs from a type, a device, and a number to add to each spatial extent."""
    peer: Callable[..., torch.Tensor]
    """PyTorch's equivalent. Like the op, it is called with the inputs and then `arguments`."""
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    devices: tuple[str, ...] = ("cpu", "cuda")
    peer_name: str = "PyTorch"
    is_capturable: bool = True
    peer_is_capturable: bool = True
    peer_is_compilable: bool = True
    gpu_peers: Callable[[Sets], Mapping[str, Callable[..., Any]]] = lambda sets: {}
    """Returns the installed third-party implementations, set up for these inputs."""
    ours: Callable[..., torch.Tensor] | None = None
    """An adapter to call instead of the op, if the op does not take the inputs as they are."""
    why_peer_is_not_exported: str | None = None
    """If there is a reason, the peer runs in neither ONNX Runtime nor TensorRT."""


def if_installed(module: str, name: str) -> Callable[[Sets], dict[str, Callable[..., Any]]]:
    """Returns a `gpu_peers` function that offers `module.name` if its package is installed."""
    project = module.partition(".")[0]

    def find(sets: Sets) -> dict[str, Callable[..., Any]]:
        if importlib.util.find_spec(project) is None:
            return {}
        return {project: getattr(importlib.import_module(module), name)}

    return find
