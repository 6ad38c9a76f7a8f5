"""The steps of the self-test that need PyTorch. The others also run where it is not installed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opgraft.base.op import Op
from opgraft.pytorch.arguments import as_tuple, tensors_in
from opgraft.pytorch.arrays import as_arguments, to_numpy
from opgraft.pytorch.engine_module import EngineModule
from opgraft.pytorch.hosted import HostedOp
from opgraft.pytorch.oracle import exact_outputs

Arrays = list[np.ndarray]


def has_cuda() -> bool:
    return torch.cuda.is_available()


def reference_outputs(op: Op, call: Arrays) -> Arrays:
    arguments = as_arguments(op, call, "cpu")
    return list(map(to_numpy, exact_outputs(op, arguments, op.example_attributes)))


def outputs_of(function: Callable[..., Any], op: Op, call: Arrays, device: str) -> Arrays:
    """Calls `function` with the op's PyTorch arguments, and returns its outputs as arrays."""
    return list(map(to_numpy, as_tuple(function(*as_arguments(op, call, device)))))


def in_plugin_host(op: Op, calls: Sequence[Arrays]) -> HostedOp:
    return HostedOp(op, [as_arguments(op, call, "cuda") for call in calls], op.example_attributes)


class CapturedEngine:
    """Takes the op's arguments, and replays a CUDA graph from the second call of each shape on."""

    def __init__(self, plan: bytes) -> None:
        self.module = EngineModule(plan, cuda_graphs=True)

    def __call__(self, *args: Any) -> Any:
        return self.module(*tensors_in(args))
