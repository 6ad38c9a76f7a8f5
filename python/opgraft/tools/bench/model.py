"""Times a whole model on a target, and compares it before and after grafting."""

import dataclasses
import functools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import wrapt

from opgraft._core import Error
from opgraft.base.accuracy import relative_error
from opgraft.base.findings import Finding
from opgraft.base.graft_policy import Decision
from opgraft.graph.files import save_model
from opgraft.graph.graft import graft_model
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.compare import compare_outputs, default_tolerance, output_choices
from opgraft.runtimes.trt.package import load_package
from opgraft.runtimes.trt.profile import make_profile
from opgraft.tools.bench.layers import Layer, engine_layers, session_layers
from opgraft.tools.bench.timing import time_on_cpu

if TYPE_CHECKING:
    import torch

    from opgraft.pytorch import arrays
    from opgraft.tools.bench import bound_session, timed_engine, timing
else:
    torch = wrapt.lazy_import("torch")
    arrays = wrapt.lazy_import("opgraft.pytorch.arrays")
    bound_session = wrapt.lazy_import("opgraft.tools.bench.bound_session")
    timed_engine = wrapt.lazy_import("opgraft.tools.bench.timed_engine")
    timing = wrapt.lazy_import("opgraft.tools.bench.timing")


Feeds = Mapping[str, np.ndarray]


@dataclasses.dataclass
class Timing:
    runtime: str
    milliseconds: float | None = None
    problem: str = ""
    layers: list[Layer] = dataclasses.field(default_factory=list)
    """In the order of execution. Empty unless they were asked for."""


@dataclasses.dataclass
class Comparison:
    before: Timing
    after: Timing
    error: float | None
    """The largest relative error between the two models' outputs, if any were compared."""
    decisions: list[Decision]
    difference: Finding | None = None
    """For the worst output, if it is beyond the tolerance."""


def default_target() -> str:
    """TensorRT if it runs on this machine, and otherwise ONNX Runtime."""
    tensorrt = load_package("tensorrt")
    return "tensorrt" if tensorrt and not tensorrt.why_it_cannot_run() else "onnxruntime"


def time_model(
    model: Path | ir.Model,
    feeds: Feeds,
    target: str,
    *,
    device: str | None = None,
    threads: int | None = None,
    options: BuildOptions | None = None,
    layers: bool = False,
    seconds: float = 2.0,
) -> tuple[Timing, list[Any]]:
    """Returns the time of one run on "tensorrt" or "onnxruntime", and the model's outputs.

    `device` ("cpu" or "cuda", by default the GPU if it can) and `threads` are for ONNX Runtime, and
    `options` for TensorRT. On a GPU, copies from and to the host are not timed. `layers` adds each
    layer's time, except on ONNX Runtime's CUDA provider. Raises `Error` if the model does not run.
    """
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        path = model if isinstance(model, Path) else Path(folder, "model.onnx")
        if isinstance(model, ir.Model):
            save_model(model, path)
        if target == "tensorrt":
            return time_engine(build_for(path, feeds, options), feeds, layers, seconds)
        if target != "onnxruntime":
            raise Error(f"the target must be tensorrt or onnxruntime, got {target!r}")
        if device == "cuda" or (device is None and ort.has_cuda() and torch.cuda.is_available()):
            return _on_cuda_provider(path, feeds, seconds)
        return _on_cpu_provider(path, feeds, threads, layers, seconds)


def compare_grafting(
    path: Path,
    model: ir.Model,
    feeds: Feeds,
    ops: list[str] | None,
    threads: int | None,
    options: BuildOptions,
) -> Comparison:
    """Grafts for the default target, and times both models with their layers."""
    target = default_target()
    grafted, decisions = graft_model(model, target, ops)
    time = functools.partial(time_model, threads=threads, options=options, layers=True)
    after, found = time(grafted, feeds, target)
    try:
        before, expected = time(path, feeds, target)
    except Error as refusal:
        return Comparison(Timing(after.runtime, problem=str(refusal)), after, None, decisions)
    if not (names := comparable_outputs(model)):
        return Comparison(before, after, None, decisions)
    arrays, wanted = {name: found[i] for i, name in names.items()}, [expected[i] for i in names]
    error = max(relative_error(found[i], expected[i]) for i in names)
    tolerance = default_tolerance(model, options.precision)
    worst = compare_outputs(arrays, wanted, tolerance, output_choices(model))
    return Comparison(before, after, error, decisions, None if worst.status == "passed" else worst)


def comparable_outputs(model: ir.Model) -> dict[int, str]:
    """Returns the positions and the names of the outputs that are tensors of numbers."""
    outputs = model.graph.outputs
    return {
        outputs.index(x): x.name or ""
        for x in outputs
        if isinstance(x.type, ir.TensorType | None) and x.dtype != ir.DataType.STRING
    }


def _on_cpu_provider(
    path: Path, feeds: Feeds, threads: int | None, layers: bool, seconds: float
) -> tuple[Timing, list[Any]]:
    options = ort.quiet_options()
    options.intra_op_num_threads = threads or 0
    session = ort.session(path, providers=["CPUExecutionProvider"], options=options)
    outputs = ort.run(session, feeds)
    time = time_on_cpu(ort.run, [(session, feeds)], seconds)
    profile = session_layers(path, feeds, threads) if layers else []
    return Timing(ort.describe(session), time / 1e3, layers=profile), outputs


def _on_cuda_provider(path: Path, feeds: Feeds, seconds: float) -> tuple[Timing, list[Any]]:
    if not ort.has_cuda():
        raise Error("ONNX Runtime's CUDA provider needs onnxruntime-gpu and a GPU")
    bound = bound_session.BoundSession(path)
    outputs = ort.run(bound.session, feeds)
    inputs = [arrays.from_numpy(feeds[x.name]).cuda() for x in bound.session.get_inputs()]
    time = bound.time(timing.GpuTimer(seconds), [[x.contiguous() for x in inputs]])
    return Timing(ort.describe(bound.session), time / 1e3), outputs


def build_for(path: Path, feeds: Feeds, options: BuildOptions | None) -> bytes:
    """Returns the plan of an engine for the shapes of `feeds`."""
    profile = make_profile({}, {name: array.shape for name, array in feeds.items()}, {})
    return build_engine(path, profile, options or BuildOptions(embed=False)).plan


def time_engine(
    plan: bytes, feeds: Feeds, layers: bool = False, seconds: float = 2.0
) -> tuple[Timing, list[Any]]:
    """Like `time_model`, for an engine that has been built."""
    timed = timed_engine.TimedEngine(plan)
    engine = timed.engine
    inputs = [arrays.from_numpy(feeds[port.name]) for port in engine.inputs]
    outputs = list(map(arrays.to_numpy, timed.run(inputs)))
    time = timed.time(timing.GpuTimer(seconds), [inputs])
    placed = timed.placed(inputs)
    found = (
        engine_layers(engine, [(x.shape, x.data_ptr() or 256) for x in placed]) if layers else []
    )
    return Timing(str(engine.flavour), time / 1e3, layers=found), outputs
