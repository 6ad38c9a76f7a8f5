"""Runs a TensorRT engine on torch tensors."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import torch

from opgraft._core import Error
from opgraft.library import load
from opgraft.op import loaded_ops
from opgraft.paths import StrPath, existing_file, written_whole
from opgraft.pytorch.arguments import one_or_tuple
from opgraft.pytorch.dtypes import TO_TORCH
from opgraft.runtimes.trt.context import Context, Output
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.label import Label, read_label
from opgraft.serving import shipping

_MOST_GRAPHS = 8


class EngineModule(torch.nn.Module):
    """Takes the engine's inputs in order, runs on the current stream, and gives new tensors.

    With `cuda_graphs`, each set of shapes is captured once and then replayed.
    """

    def __init__(
        self,
        plan: bytes,
        libraries: Sequence[StrPath] = (),
        *,
        trusted: bool = False,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.cuda_graphs = cuda_graphs
        self._settings = (libraries, trusted)
        self._loaded: _Loaded | None = None

    @classmethod
    def load(
        cls, path: StrPath, libraries: Sequence[StrPath] = (), **options: bool
    ) -> "EngineModule":
        module = cls(existing_file(path).read_bytes(), libraries, **options)
        module.engine()
        return module

    def save(self, path: StrPath) -> None:
        """As an ordinary plan file."""
        with written_whole(path) as draft:
            draft.write_bytes(self.plan)

    def engine(self) -> Engine:
        """Loads it, on the current device, when it is first needed."""
        if self._loaded is None:
            self._loaded = _Loaded(Engine(self.plan, *self._settings))
        return self._loaded.engine

    def forward(self, *inputs: torch.Tensor) -> Any:
        self.engine()
        assert self._loaded is not None
        outputs = self._loaded.run(inputs, self.cuda_graphs)
        return one_or_tuple(outputs)

    def __getstate__(self) -> dict[str, Any]:
        libraries, trusted = self._settings
        label = read_label(self.plan) or Label()
        needed = [op for op in loaded_ops() if str(op.name) in label.ops and not label.embedded]
        paths = [*(op.library_path for op in needed), *(load(each).path for each in libraries)]
        return {**vars(self), "_settings": ((), trusted), "_loaded": shipping.pack(paths)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shipping.unpack(state["_loaded"])
        super().__setstate__({**state, "_loaded": None})


class _Loaded:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._device = torch.device("cuda", torch.cuda.current_device())
        self._context = engine.new_context()
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._lock = threading.Lock()
        self._last_stream: torch.cuda.Stream | None = None

    def run(self, given: Sequence[torch.Tensor], use_graphs: bool) -> list[torch.Tensor]:
        inputs = self._checked(given)
        with self._lock, torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return _enqueue(self._context, inputs, self._device)
            # The context's memory serves one call at a time, on whichever stream.
            stream = torch.cuda.current_stream()
            if self._last_stream not in (None, stream):
                stream.wait_stream(self._last_stream)
            self._last_stream = stream

            shapes = tuple(tensor.shape for tensor in inputs)
            if use_graphs and shapes in self._graphs:
                return self._graphs[shapes].replay(inputs)
            outputs = _enqueue(self._context, inputs, self._device)
            uses_host = any(port.on_host for port in (*self.engine.inputs, *self.engine.outputs))
            if (
                use_graphs
                and not uses_host
                and not self._context.waits_for_data
                and len(self._graphs) < _MOST_GRAPHS
            ):
                self._graphs[shapes] = _Graph(self.engine.new_context(), inputs, self._device)
            return outputs

    def _checked(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        ports = self.engine.inputs
        if len(given) != len(ports):
            names = ", ".join(port.name for port in ports)
            raise Error(f"the engine takes ({names}), got {len(given)} inputs")
        for port, tensor in zip(ports, given, strict=True):
            if tensor.dtype != TO_TORCH[port.dtype] or not (
                port.on_host or tensor.device == self._device
            ):
                raise Error(
                    f"input {port.name!r} must be {TO_TORCH[port.dtype]} on {self._device}, "
                    f"got {tensor.dtype} on {tensor.device}"
                )
        pairs = zip(ports, given, strict=True)
        return [_aligned(tensor.cpu() if port.on_host else tensor) for port, tensor in pairs]


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 256 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _enqueue(
    context: Context, inputs: Sequence[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    def allocate(size: int) -> tuple[torch.Tensor, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        return memory, memory.data_ptr()

    def as_tensor(output: Output) -> torch.Tensor:
        if output.port.on_host:
            return torch.from_numpy(output.memory)
        dtype = TO_TORCH[output.port.dtype]
        used: torch.Tensor = output.memory[: math.prod(output.shape) * dtype.itemsize]
        return used.view(dtype).view(output.shape)

    # TensorRT wants an address for an empty tensor too.
    spare = allocate(8) if any(tensor.numel() == 0 for tensor in inputs) else (None, 0)
    described = [(tensor.shape, tensor.data_ptr() or spare[1]) for tensor in inputs]
    return list(
        map(as_tensor, context.run(described, allocate, torch.cuda.current_stream().cuda_stream))
    )


class _Graph:
    """It has a context of its own, because a change of shape would spoil what it captured."""

    def __init__(
        self, context: Context, inputs: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        self._context = context
        self._inputs = [tensor.clone() for tensor in inputs]
        _enqueue(context, self._inputs, device)  # TensorRT finishes its set-up in the first call.
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._outputs = _enqueue(context, self._inputs, device)

    def replay(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
