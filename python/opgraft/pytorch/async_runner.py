"""Queues the runs of an ONNX Runtime session on a CUDA stream of ours, without waiting for them.

Some kernels, such as Concat's, take pinned memory in each run. ONNX Runtime releases it only after
a run that waits for the GPU, or else from a stream callback when the session dies. That callback
outlives the session, so it also frees the allocator's pages with cudaFreeHost. CUDA forbids its
calls in a callback, so the process aborts.
"""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

import onnxruntime
from opgraft._core import Error
from opgraft.pytorch.arrays import to_numpy
from opgraft.runtimes import ort

# This bounds the pinned memory that piles up: a few kilobytes for each such kernel in each run.
MAX_RUNS_WITHOUT_WAITING = 256


class AsyncRunner:
    """Not thread-safe. `synchronize` waits for the session's stream."""

    def __init__(
        self, session: onnxruntime.InferenceSession, synchronize: Callable[[], None]
    ) -> None:
        self._session = session
        self._waiting, self._not_waiting = _run_options(waits=True), _run_options(waits=False)
        self._runs = 0
        self._last_inputs: dict[str, torch.Tensor] = {}
        weakref.finalize(self, _release_pinned_memory, session, self._last_inputs, synchronize)

    def run(self, binding: Any, inputs: Mapping[str, torch.Tensor], may_wait: bool) -> None:
        """`inputs` are the tensors that are bound. They stay alive until the next run."""
        self._runs += 1
        waits = may_wait and self._runs % MAX_RUNS_WITHOUT_WAITING == 0
        ort.run_bound(self._session, binding, self._waiting if waits else self._not_waiting)
        self._last_inputs.update(inputs)


def _run_options(waits: bool) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    # No graph is captured. Without this entry, looking it up throws in each run: about 60 µs.
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def _release_pinned_memory(
    session: onnxruntime.InferenceSession,
    inputs: Mapping[str, torch.Tensor],
    synchronize: Callable[[], None],
) -> None:
    """Makes a last run that waits. It reads copies, so that it updates no tensor in place."""
    if not inputs:
        return
    try:
        synchronize()
        ort.run(session, {name: to_numpy(tensor) for name, tensor in inputs.items()})
        synchronize()
    except (Error, RuntimeError):
        # A failed run releases nothing, so this session must never die.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
