"""Runs an ONNX file on torch tensors, through ONNX Runtime."""

from typing import Any

import torch

from opgraft.pytorch.arguments import one_or_tuple
from opgraft.pytorch.arrays import from_numpy, to_numpy
from opgraft.runtimes import ort
from opgraft.serving import shipping


class SessionModule(torch.nn.Module):
    """Takes the model's inputs in order. Tensors pass through host memory."""

    def __init__(self, files: dict[str, bytes]) -> None:
        """`files` holds MODEL_FILE and its external data."""
        super().__init__()
        self.files = files
        self.session = ort.session_from_files(files)
        self._names = [each.name for each in self.session.get_inputs()]

    def forward(self, *inputs: torch.Tensor) -> Any:
        arrays = ort.run(self.session, dict(zip(self._names, map(to_numpy, inputs), strict=True)))
        outputs = [from_numpy(array).to(inputs[0].device if inputs else None) for array in arrays]
        return one_or_tuple(outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "session": shipping.pack(self.session.libraries())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shipping.unpack(state["session"])
        super().__setstate__({**state, "session": ort.session_from_files(state["files"])})
