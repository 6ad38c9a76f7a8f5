"""Runs an ONNX Runtime session on CUDA tensors, without copying them."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

import onnxruntime
from opgraft import _core
from opgraft.pytorch.async_runner import AsyncRunner
from opgraft.pytorch.dtypes import FROM_TORCH, TO_TORCH, UNKNOWN
from opgraft.pytorch.side_stream import SideStream
from opgraft.runtimes import ort

_MAX_SHAPES = 1024
_Outputs = list[tuple[int, list[int]]]  # The type and shape of each output.
_Named = Mapping[str, torch.Tensor]
_Updated = Mapping[int, torch.Tensor]  # The outputs that are written into an input.


class CudaSession:
    """A session's stream is fixed, so this one has its own, ordered with the caller's by events.

    ONNX Runtime writes straight into new tensors once a first run has shown the outputs' shapes.
    """

    def __init__(self, files: Mapping[str, bytes], device: torch.device | None) -> None:
        self._stream = SideStream(device if device is not None and device.type == "cuda" else None)
        self._device = self._stream.device
        settings = {"device_id": self._device.index, ort.STREAM_OPTION: str(self._stream.handle)}
        providers = [(ort.CUDA_PROVIDER, settings), "CPUExecutionProvider"]
        self.session = session = ort.session_from_files(files, providers=providers)
        self._runner = AsyncRunner(session, self._stream.synchronize)
        self._was_captured = False
        self._inputs = [each.name for each in session.get_inputs()]
        self._outputs = [each.name for each in session.get_outputs()]
        self._has_started = ort.CUDA_PROVIDER in session.get_providers()
        self._reads_on_host = _reads_inputs_on_host(session)
        self._shapes_are_predictable = _shapes_follow_from_inputs(session)
        self._known_outputs: dict[tuple[torch.Size, ...], _Outputs] = {}
        self._binding = session.io_binding()
        # Runs share the stream, and with it the workspaces of cuBLAS and cuDNN.
        self._lock = threading.Lock()

    def takes(self, inputs: Sequence[torch.Tensor]) -> bool:
        return self._has_started and bool(inputs) and inputs[0].device == self._device

    def run(self, given: Sequence[torch.Tensor], donated: Mapping[int, int]) -> list[torch.Tensor]:
        """`donated` maps the inputs that are updated in place to the outputs that they become."""
        inputs = [
            (x if x.device == self._device else x.to(self._device)).contiguous() for x in given
        ]
        shapes = tuple(tensor.shape for tensor in inputs)
        updated = {output: inputs[index] for index, output in donated.items()}
        if self._reads_on_host:  # Binding such an input copies it at once, on no stream.
            torch.cuda.current_stream(self._device).synchronize()
        with ort.explained_errors(), self._lock:
            known = self._known_outputs.get(shapes)
            binding = self.session.io_binding() if known is None else self._binding
            named = dict(zip(self._inputs, inputs, strict=True))
            for name, tensor in named.items():
                self._bind(binding.bind_input, name, tensor)
            if known is None:
                return self._run_and_copy(binding, named, shapes, updated)
            outputs = self._allocate(known, updated)
            for name, tensor in zip(self._outputs, outputs, strict=True):
                self._bind(binding.bind_output, name, tensor)
            self._enqueue(binding, named)
        return outputs

    def _enqueue(self, binding: Any, inputs: _Named) -> None:
        # A graph goes on reading the pinned memory that a waiting run would release.
        self._was_captured |= torch.cuda.is_current_stream_capturing()
        with self._stream:
            self._runner.run(binding, inputs, may_wait=not self._was_captured)

    def _bind(self, bind: Any, name: str, tensor: torch.Tensor) -> None:
        dtype = FROM_TORCH.get(tensor.dtype, UNKNOWN)
        # An empty tensor has no address, but a binding needs one.
        address = tensor.data_ptr() or 256
        bind(name, "cuda", self._device.index, dtype, tuple(tensor.shape), address)

    def _allocate(self, outputs: _Outputs, updated: _Updated) -> list[torch.Tensor]:
        return [
            updated[index]
            if index in updated
            else torch.empty(shape, dtype=TO_TORCH[dtype], device=self._device)
            for index, (dtype, shape) in enumerate(outputs)
        ]

    def _run_and_copy(
        self, binding: Any, inputs: _Named, shapes: tuple[torch.Size, ...], updated: _Updated
    ) -> list[torch.Tensor]:
        for index, name in enumerate(self._outputs):
            if index in updated:
                self._bind(binding.bind_output, name, updated[index])
            else:
                binding.bind_output(name, "cuda", self._device.index)
        self._enqueue(binding, inputs)
        values = binding.get_outputs()
        found = [(int(ir.DataType(value.element_type())), value.shape()) for value in values]
        outputs = self._allocate(found, updated)
        with self._stream, torch.cuda.device(self._device):
            for tensor, value in zip(outputs, values, strict=True):
                if tensor.numel() and tensor.data_ptr() != value.data_ptr():
                    _core.gpu_copy_async(
                        tensor.data_ptr(), value.data_ptr(), tensor.nbytes, self._stream.handle
                    )
        if self._shapes_are_predictable and len(self._known_outputs) < _MAX_SHAPES:
            self._known_outputs[shapes] = found
        return outputs


def _reads_inputs_on_host(session: onnxruntime.InferenceSession) -> bool:
    if not hasattr(session, "get_input_memory_infos"):  # Not available before 1.23.
        return True
    return any(
        not place.name.startswith("Cuda") or "Pinned" in place.name
        for place in session.get_input_memory_infos()
    )


def _shapes_follow_from_inputs(session: onnxruntime.InferenceSession) -> bool:
    """Whether each extent of the outputs is a number, or a formula of the inputs' extents."""

    def symbols(ports: Sequence[Any]) -> set[str | None]:
        extents = [extent for port in ports for extent in port.shape]
        names = (re.findall(r"\b[^\W\d]\w*\b(?!\()", x) for x in extents if isinstance(x, str))
        return {name for each in names for name in each} | ({None} & set(extents))

    # ONNX Runtime reports an unknown rank as an empty shape.
    has_ranks = all(port.shape for port in session.get_outputs())
    return has_ranks and symbols(session.get_outputs()) <= symbols(session.get_inputs()) - {None}
