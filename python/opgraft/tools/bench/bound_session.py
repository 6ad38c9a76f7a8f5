"""Runs a model on ONNX Runtime's CUDA provider with bound buffers, so that nothing is copied."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opgraft._core import Error
from opgraft.pytorch.async_runner import AsyncRunner
from opgraft.pytorch.dtypes import FROM_TORCH
from opgraft.runtimes import ort
from opgraft.tools.bench.timing import GpuTimer, Sets, capture_stream


class BoundSession:
    def __init__(self, path: Path, on_gpu_only: bool = False) -> None:
        """With `on_gpu_only`, a model is refused if one of its nodes would run on the CPU."""
        options = ort.quiet_options()
        if on_gpu_only:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        settings = {
            "device_id": torch.cuda.current_device(),
            ort.STREAM_OPTION: str(capture_stream().cuda_stream),
            "arena_extend_strategy": "kSameAsRequested",
        }
        self.session = ort.session(path, providers=[(ort.CUDA_PROVIDER, settings)], options=options)
        if ort.CUDA_PROVIDER not in self.session.get_providers():
            raise Error("ONNX Runtime's CUDA provider did not start")
        self._runner = AsyncRunner(self.session, capture_stream().synchronize)

    def time(self, timer: GpuTimer, sets: Sets) -> float:
        """Returns the GPU's time for a run, in microseconds."""
        torch.cuda.synchronize()
        names = [port.name for port in self.session.get_inputs()]
        named = [dict(zip(names, inputs, strict=True)) for inputs in sets]
        run = functools.partial(self._runner.run, may_wait=False)
        with torch.cuda.stream(capture_stream()):
            return timer.between_events(run, [(self._bind(each), each) for each in named])

    def _bind(self, inputs: Mapping[str, torch.Tensor]) -> Any:
        """The first run on a binding allocates its outputs, and later runs reuse them."""
        binding, device = self.session.io_binding(), torch.cuda.current_device()
        for name, x in inputs.items():
            # An empty tensor has no address, but a binding needs one.
            address = x.data_ptr() or 256
            binding.bind_input(name, "cuda", device, FROM_TORCH[x.dtype], x.shape, address)
        for port in self.session.get_outputs():
            binding.bind_output(port.name, "cuda", device)
        return binding
