"""`opgraft graft --measure`: grafts an ONNX model by timing it on this machine."""

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.accuracy import relative_error
from opgraft.base.graft_policy import Choices, Decision
from opgraft.base.graft_search import Sample, choose_by_timing
from opgraft.graph.files import save_model
from opgraft.graph.graft import graft_model
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions
from opgraft.runtimes.trt.compare import default_tolerance, output_choices
from opgraft.tools.bench.model import (
    Feeds,
    build_for,
    comparable_outputs,
    default_target,
    time_engine,
    time_model,
)

_SAMPLE_SECONDS = 0.3


def graft_measured(
    model: ir.Model,
    feeds: Feeds,
    target: str,
    *,
    device: str | None = None,
    threads: int | None = None,
    options: BuildOptions | None = None,
) -> tuple[ir.Model, list[Decision]]:
    """Like `graft_model`, but makes an optional replacement only if it is faster on `feeds`.

    The keywords are those of `time_model`.
    """
    if target == "tensorrt" and default_target() != target:
        raise Error("TensorRT does not run here, so only the target onnxruntime can be measured")
    options = options or BuildOptions(embed=False)
    tolerance = default_tolerance(model, options.precision)
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        # With one cache, the engines get the same tactics for the layers that they share.
        cache = options.timing_cache or Path(folder, "timing.cache")
        settings = dataclasses.replace(options, timing_cache=cache)
        expected = functools.cache(lambda: _expected_outputs(model, feeds, Path(folder)))
        numbers = itertools.count()

        def prepare(choices: Choices) -> Callable[[], Sample]:
            variant = graft_model(model, target, choices=choices)[0]
            return functools.partial(run, variant, Path(folder, f"{next(numbers)}.onnx"))

        def run(variant: ir.Model, path: Path) -> Sample:
            """The files are written by the first run, so each engine is built once."""
            if not path.exists():
                save_model(variant, path)
            if target == "tensorrt":
                if not (engine := path.with_suffix(".engine")).exists():
                    engine.write_bytes(build_for(path, feeds, settings))
                timing, outputs = time_engine(engine.read_bytes(), feeds, seconds=_SAMPLE_SECONDS)
            else:
                timing, outputs = time_model(
                    path, feeds, target, device=device, threads=threads, seconds=_SAMPLE_SECONDS
                )
            errors = [relative_error(outputs[index], x) for index, x in expected().items()]
            error = max(errors, default=0) / tolerance
            return Sample(timing.runtime, timing.milliseconds or 0, error)

        return graft_model(model, target, choices=choose_by_timing(prepare))


def _expected_outputs(model: ir.Model, feeds: Feeds, folder: Path) -> Mapping[int, Any]:
    """Returns ONNX Runtime's outputs by position, but for those that a near-tie can reorder."""
    save_model(model, path := folder / "source.onnx")
    try:
        session = ort.session(path, providers=["CPUExecutionProvider"], options=ort.quiet_options())
        outputs = ort.run(session, feeds)
    except Error:  # It has nodes that only the target knows.
        return {}
    unstable = output_choices(model)
    return {i: outputs[i] for i, name in comparable_outputs(model).items() if name not in unstable}
