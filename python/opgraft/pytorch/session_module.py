"""Runs an ONNX file on torch tensors, through ONNX Runtime."""

from typing import Any

import torch

from opgraft.base import library_pickling
from opgraft.pytorch.arguments import one_or_tuple
from opgraft.pytorch.arrays import from_numpy, to_numpy
from opgraft.pytorch.cuda_session import CudaSession
from opgraft.runtimes import ort


class SessionModule(torch.nn.Module):
    """Takes the model's inputs in order, and returns new tensors on the first input's device.

    With ONNX Runtime's CUDA provider, CUDA tensors stay on the GPU and the run is ordered on the
    current stream. Other tensors pass through host memory.
    """

    def __init__(self, files: dict[str, bytes], device: torch.device | None = None) -> None:
        """`files` holds MODEL_FILE and its external data. `device` names the GPU to use."""
        super().__init__()
        self.files = files
        self._open(device)

    def _open(self, device: torch.device | None = None) -> None:
        self._on_gpu = None
        if ort.has_cuda() and torch.cuda.is_available():
            self._on_gpu = CudaSession(self.files, device)
        self.session = self._on_gpu.session if self._on_gpu else ort.session_from_files(self.files)
        self._names = [each.name for each in self.session.get_inputs()]

    def forward(self, *inputs: torch.Tensor) -> Any:
        if self._on_gpu and self._on_gpu.takes(inputs):
            return one_or_tuple(self._on_gpu.run(inputs))
        arrays = ort.run(self.session, dict(zip(self._names, map(to_numpy, inputs), strict=True)))
        outputs = [from_numpy(array).to(inputs[0].device if inputs else None) for array in arrays]
        return one_or_tuple(outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "session": library_pickling.pack(self.session.libraries()),
            "_on_gpu": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        library_pickling.unpack(state["session"])
        super().__setstate__(state)
        self._open()
