"""A model for Triton's Python backend, written by `opgraft bundle`. It needs only ONNX Runtime."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as backend

import onnxruntime


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        folder = Path(__file__).parent
        options = onnxruntime.SessionOptions()
        for library in sorted(folder.glob("libraries/*")):
            options.register_custom_ops_library(str(library))
        providers: list[Any] = ["CPUExecutionProvider"]
        if args["model_instance_kind"] == "GPU":
            device = {"device_id": int(args["model_instance_device_id"])}
            providers.insert(0, ("CUDAExecutionProvider", device))
        self.session = onnxruntime.InferenceSession(folder / "graph.onnx", options, providers)
        self.outputs = [each["name"] for each in json.loads(args["model_config"])["output"]]
        self.scalars = [each.name for each in self.session.get_inputs() if not each.shape]

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        feeds = {each.name(): each.as_numpy() for each in request.inputs()}
        try:
            # Triton has no scalars, so they travel as one element.
            feeds |= {name: feeds[name].reshape(()) for name in self.scalars}
            arrays = list(map(np.atleast_1d, self.session.run(self.outputs, feeds)))
        except Exception as error:  # Only this request fails.
            return backend.InferenceResponse([], error=backend.TritonError(str(error)))
        return backend.InferenceResponse(list(map(backend.Tensor, self.outputs, arrays)))
