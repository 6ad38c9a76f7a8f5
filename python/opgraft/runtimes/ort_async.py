"""Queues the runs of an ONNX Runtime session on a CUDA stream of ours, without waiting for them.

Some kernels, such as Concat's, take pinned memory in each run. ONNX Runtime releases it only after
a run that waits for the GPU, or else from a stream callback when the session dies. That callback
outlives the session, so it frees the whole arena. Callbacks must not call CUDA, and the process
aborts.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime
from opgraft._core import Error
from opgraft.runtimes.ort import run_bound

# Each of these runs holds a few hundred bytes of pinned memory for each such kernel.
MAX_RUNS_WITHOUT_WAITING = 256
_FATAL = 4


class AsyncRunner:
    """Not thread-safe. `synchronize` waits for the session's stream."""

    def __init__(
        self, session: onnxruntime.InferenceSession, synchronize: Callable[[], None]
    ) -> None:
        self._session = session
        self._waiting, self._not_waiting = _run_options(waits=True), _run_options(waits=False)
        self._runs = 0
        self._first_binding: list[Any] = []
        weakref.finalize(self, _release_pinned_memory, session, self._first_binding, synchronize)

    def run(self, binding: Any, may_wait: bool) -> None:
        """The inputs of the first binding that runs must not be bound anew."""
        if self._runs == 0:
            self._first_binding[:] = [binding]
        waits = may_wait and (self._runs + 1) % MAX_RUNS_WITHOUT_WAITING == 0
        run_bound(self._session, binding, self._waiting if waits else self._not_waiting)
        self._runs += 1


def _run_options(waits: bool) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    # No graph is captured. Without this entry, looking it up throws in each run: about 60 µs.
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def _release_pinned_memory(
    session: onnxruntime.InferenceSession, bindings: list[Any], synchronize: Callable[[], None]
) -> None:
    """Makes a run that stops before its first kernel, and so touches none of the bound memory."""
    options = _run_options(waits=True)
    options.terminate, options.log_severity_level = True, _FATAL
    for binding in bindings:
        binding.clear_binding_outputs()
        for port in session.get_outputs():
            binding.bind_output(port.name)
        with contextlib.suppress(Error):  # A terminated run always fails.
            run_bound(session, binding, options)
    synchronize()
