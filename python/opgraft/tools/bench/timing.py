"""Times functions over rotating sets of inputs. Results are in microseconds per call."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    import torch
else:
    torch = wrapt.lazy_import("torch")


Sets = Sequence[Sequence[Any]]
SECONDS_PER_FIGURE = 2.0
_MIN_REPLAYS, _MAX_REPLAYS = 3, 15
_MAX_CACHED_BYTES = 3e9
_CYCLES_PER_SECOND = 2e9  # About the highest clock of any GPU.


class GpuTimer:
    """Times calls on the GPU. Each figure takes 15 passes over the sets, or about `seconds`."""

    def __init__(self, seconds: float = SECONDS_PER_FIGURE) -> None:
        self._seconds = seconds
        self._last: torch.cuda.CUDAGraph | None = None  # The next graph reuses its memory.

    def in_graph(self, function: Callable[..., Any], sets: Sets) -> float:
        """Returns the median time per call, from replays of a graph with one call for each set."""
        # Once a capture has begun, PyTorch cannot give cached memory back to make room.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MAX_CACHED_BYTES:
            self._last = None
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(capture_stream()):
            for inputs in sets[:2]:
                function(*inputs)
            torch.cuda.synchronize()
            graph.capture_begin(pool=self._last.pool() if self._last else None)
            try:
                kept = [function(*inputs) for inputs in sets]  # So no two calls share an output.
            finally:
                self._end_capture(graph)
        self._last = graph
        return self.between_events(graph.replay, [()]) / len(kept)

    def _end_capture(self, graph: "torch.cuda.CUDAGraph") -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # PyTorch then leaves the memory pool and the random generator in capture mode. The pool
            # is given up, and a capture that succeeds resets the generator.
            self._last, spare = None, torch.cuda.CUDAGraph()
            spare.capture_begin()
            torch.zeros(1, device="cuda")
            spare.capture_end()
            raise

    def between_events(self, function: Callable[..., Any], sets: Sets) -> float:
        """Times calls on the current stream, without a graph.

        The GPU is held up until the host has queued a whole pass. So the host's time counts only if
        the function waits for the GPU.
        """
        times: list[float] = []
        began = time.perf_counter()
        queueing = 0.0
        while len(times) <= _MIN_REPLAYS or (
            len(times) <= _MAX_REPLAYS and time.perf_counter() < began + self._seconds
        ):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(int(queueing * _CYCLES_PER_SECOND))
            host_start = time.perf_counter()
            start.record()
            for inputs in sets:
                function(*inputs)
            end.record()
            host_time = 1.2 * (time.perf_counter() - host_start)
            queueing = min(queueing or host_time, host_time)
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(sets))
        return float(statistics.median(times[1:]))  # The first pass warms up.


def capture_stream() -> "torch.cuda.Stream":
    """The stream on which graphs are captured, for a runtime whose stream is fixed."""
    return _stream_of(torch.cuda.current_device())


@functools.cache
def _stream_of(device: int) -> "torch.cuda.Stream":
    return torch.cuda.Stream(device)


def time_on_gpu(function: Callable[..., Any], sets: Sets) -> float:
    """Returns the median time per call, from replays of a CUDA graph with one call for each set."""
    return GpuTimer().in_graph(function, sets)


def time_between_events(function: Callable[..., Any], sets: Sets) -> float:
    """Times calls with CUDA events, for a function that no graph can capture."""
    return GpuTimer().between_events(function, sets)


def time_on_cpu(function: Callable[..., Any], sets: Sets, seconds: float = 0.3) -> float:
    """Returns the median time of at least five calls, after two warm-up calls."""
    times: list[float] = []
    while len(times) < 7 or sum(times[2:]) < seconds:
        inputs = sets[len(times) % len(sets)]
        start = time.perf_counter()
        function(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e6
