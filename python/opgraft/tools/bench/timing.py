"""Times functions over rotating sets of inputs. Results are in microseconds per call."""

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
_REPLAYS = 15


def time_on_gpu(function: Callable[..., Any], sets: Sets) -> float:
    """Returns the median time per call, from replays of a CUDA graph with one call for each set."""
    for inputs in sets[:2]:
        function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = [function(*inputs) for inputs in sets]  # So that no two calls share an output.
    return time_between_events(graph.replay, [()]) / len(kept)


def time_between_events(function: Callable[..., Any], sets: Sets) -> float:
    """Times calls with CUDA events, without a graph, so the host's launch overhead may count."""
    times = []
    for _ in range(_REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for inputs in sets:
            function(*inputs)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(sets))
    return float(statistics.median(times))


def time_on_cpu(function: Callable[..., Any], sets: Sets, seconds: float = 0.3) -> float:
    """Returns the median time of at least five calls, after two warm-up calls."""
    times: list[float] = []
    while len(times) < 7 or sum(times[2:]) < seconds:
        inputs = sets[len(times) % len(sets)]
        start = time.perf_counter()
        function(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e6
