"""Times a whole model before and after grafting."""

import dataclasses
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import wrapt

from opgraft._core import Error
from opgraft.base.accuracy import relative_error
from opgraft.base.graft_policy import Decision
from opgraft.graph.files import save_model
from opgraft.graph.graft import graft_model
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.package import load_package
from opgraft.runtimes.trt.profile import make_profile
from opgraft.tools.bench.timing import time_on_cpu, time_on_gpu

if TYPE_CHECKING:
    from opgraft.pytorch import arguments, arrays, engine_module
else:
    arguments = wrapt.lazy_import("opgraft.pytorch.arguments")
    arrays = wrapt.lazy_import("opgraft.pytorch.arrays")
    engine_module = wrapt.lazy_import("opgraft.pytorch.engine_module")


Feeds = Mapping[str, np.ndarray]
_SECONDS = 2.0


@dataclasses.dataclass
class Timing:
    runtime: str
    milliseconds: float | None = None
    problem: str = ""


@dataclasses.dataclass
class Comparison:
    before: Timing
    after: Timing
    error: float | None
    """The largest relative error between the two models' outputs."""
    decisions: list[Decision]


def compare_grafting(
    path: Path, model: ir.Model, feeds: Feeds, ops: list[str] | None, threads: int | None
) -> Comparison:
    tensorrt = load_package("tensorrt")
    target = "tensorrt" if tensorrt and not tensorrt.why_it_cannot_run() else "onnxruntime"
    measure: Callable[..., Any] = _on_tensorrt if target == "tensorrt" else _on_onnx_runtime
    grafted, decisions = graft_model(model, target, ops)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(grafted, grafted_path := Path(folder, "grafted.onnx"))
        after, found = measure(grafted_path, feeds, threads)
    try:
        before, expected = measure(path, feeds, threads)
    except Error as refusal:
        return Comparison(Timing(after.runtime, problem=str(refusal)), after, None, decisions)
    return Comparison(before, after, max(map(relative_error, found, expected)), decisions)


def _on_onnx_runtime(path: Path, feeds: Feeds, threads: int | None) -> tuple[Timing, list[Any]]:
    options = ort.quiet_options()
    options.intra_op_num_threads = threads or 0
    session = ort.session(path, options=options)
    outputs = ort.run(session, feeds)
    time = time_on_cpu(ort.run, [(session, feeds)], _SECONDS)
    return Timing(ort.describe(session), time / 1e3), outputs


def _on_tensorrt(path: Path, feeds: Feeds, _: int | None) -> tuple[Timing, list[Any]]:
    profile = make_profile({}, {name: array.shape for name, array in feeds.items()}, {})
    module = engine_module.EngineModule(build_engine(path, profile, BuildOptions(embed=False)).plan)
    inputs = [arrays.from_numpy(feeds[port.name]).cuda() for port in module.engine().inputs]
    outputs = list(map(arrays.to_numpy, arguments.as_tuple(module(*inputs))))
    return Timing(str(module.engine().flavour), time_on_gpu(module, [inputs]) / 1e3), outputs
