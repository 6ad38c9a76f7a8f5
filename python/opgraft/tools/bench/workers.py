"""Measures cases in several processes if asked, since compiling their peers is slow.

The work goes in waves. All processes prepare cases until one has no room for more. Then they take
turns at timing theirs, while the others wait.
"""

import dataclasses
import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent import futures
from multiprocessing import synchronize
from typing import Any, Protocol, TypeVar

import torch

from opgraft._core import Error
from opgraft.bundled.common.case import Case
from opgraft.tools.bench.row import Row, Setting
from opgraft.tools.bench.timing import GpuTimer
from opgraft.tools.bench.trial import Trial

_MAX_PREPARED = 16  # The cases that one process holds at a time.
_MIN_FREE_SHARE = 0.35  # Of the GPU's memory. Preparing and timing a case need some on top.
_START_SECONDS = 300  # The longest wait for the other processes, which may still be starting.


class CaseName(Protocol):
    """Names a case, so that another process can make it."""

    def case(self, setting: Setting) -> tuple[Case, Setting]: ...


_Name = TypeVar("_Name", bound=CaseName)


def measure_all(
    names: Sequence[_Name], setting: Setting, jobs: int, seconds_per_figure: float
) -> Iterator[tuple[_Name, Row]]:
    """Yields the cases as they finish."""
    if (jobs := min(jobs, len(names))) <= 1:
        timer = GpuTimer(seconds_per_figure)
        yield from ((each, Trial(*each.case(setting)).measure(timer)) for each in names)
        return
    context = multiprocessing.get_context("spawn")  # A forked process cannot use CUDA.
    worker = _Worker(setting, _MAX_PREPARED, context.Barrier(jobs), context.Lock())
    pool = futures.ProcessPoolExecutor(jobs, context, _start, (worker, torch.get_num_threads()))
    try:
        while names:
            names = list(itertools.compress(names, pool.map(_prepare_or_put_off, names)))
            turns = [pool.submit(_take_turn, seconds_per_figure) for _ in range(jobs)]
            for done in futures.as_completed(turns):
                yield from done.result()
    except futures.BrokenExecutor as death:
        raise Error("a process died, perhaps for lack of memory: try fewer --jobs") from death
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass
class _Worker:
    """The state of one process."""

    setting: Setting
    max_prepared: int
    barrier: synchronize.Barrier
    device_lock: synchronize.Lock
    prepared: list[tuple[CaseName, Trial]] = dataclasses.field(default_factory=list)

    def has_room(self) -> bool:
        if not self.prepared:
            return True
        free, total = torch.cuda.mem_get_info() if self.setting.device == "cuda" else (1, 1)
        return len(self.prepared) < self.max_prepared and free > _MIN_FREE_SHARE * total

    def prepare(self, name: CaseName) -> None:
        self.prepared.append((name, Trial(*name.case(self.setting))))
        torch.cuda.empty_cache()

    def take_turn(self, seconds_per_figure: float) -> list[tuple[CaseName, Row]]:
        self.barrier.wait(_START_SECONDS)  # So each process gets exactly one of a wave's turns.
        with self.device_lock:
            timer = GpuTimer(seconds_per_figure)
            rows = [(name, trial.measure(timer)) for name, trial in self.prepared]
            del timer, self.prepared[:]
            torch.cuda.empty_cache()
        return rows


_worker: _Worker


def _start(worker: _Worker, threads: int) -> None:
    global _worker
    _worker = worker
    torch.set_num_threads(threads)


def _prepare_or_put_off(name: CaseName) -> bool:
    """Returns whether the case has to wait for the next wave."""
    if has_room := _worker.has_room():
        _worker.prepare(name)
    return not has_room


def _take_turn(seconds_per_figure: float) -> list[tuple[Any, Row]]:
    return _worker.take_turn(seconds_per_figure)
