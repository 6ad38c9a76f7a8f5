"""Self-tests that run the op inside a TensorRT engine."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opgraft._core import Error
from opgraft.base.array_files import load_array
from opgraft.base.child_process import run_in_child
from opgraft.graph.bodies import built_in_body, standard_opset
from opgraft.graph.files import load_model
from opgraft.graph.lower import lower
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.package import find_builder, load_package
from opgraft.runtimes.trt.profile import make_profile
from opgraft.runtimes.trt.rtx import unsupported_node
from opgraft.tools.selftest.fixture import NotRun, OpFixture, need, with_pytorch
from opgraft.tools.selftest.frameworks import need_torch


@functools.lru_cache(maxsize=2)
def _build(trial: OpFixture, embed: bool) -> bytes:
    small, large = (
        {name: array.shape for name, array in trial.feeds(call).items()} for call in trial.calls
    )
    return build_engine(
        trial.model, make_profile(small, large, large), BuildOptions(embed=embed, progress=False)
    ).plan


def _plan(trial: OpFixture, embed: bool) -> bytes:
    need(package := load_package("tensorrt"), "needs the full TensorRT")
    trial.need_device("cuda")
    need(not embed or (package and package.api.can_embed), f"{package} cannot embed libraries")
    return _build(trial, embed)


def with_library(trial: OpFixture) -> None:
    engine = Engine(_plan(trial, embed=False))
    trial.compare(lambda call: engine.run_arrays(trial.feeds(call)))


def embedded(trial: OpFixture) -> None:
    engine = Engine(_plan(trial, embed=True), trusted=True)
    trial.compare(lambda call: engine.run_arrays(trial.feeds(call)))


def in_cuda_graph(trial: OpFixture) -> None:
    plan = _plan(trial, embed=False)
    need_torch(trial, "cuda")
    engine = with_pytorch.CapturedEngine(plan)
    for _ in ("capture", "replay"):
        trial.compare_in_torch(engine, "cuda")
    # Without a captured graph, the results above came from ordinary runs.
    need(engine.module.num_graphs or trial.has_counted_output, "the engine cannot be captured")


def in_new_process(trial: OpFixture) -> None:
    (trial.folder / "engine").write_bytes(_plan(trial, embed=True))

    def run(call: list[np.ndarray]) -> list[np.ndarray]:
        for name, array in trial.feeds(call).items():
            np.save(trial.folder / name, array)
        child = run_in_child(_run_saved_engine, str(trial.folder))
        if child.death:
            raise Error(f"the process {child.death}")
        return [load_array(path) for path in child.items]

    trial.compare(run)


def _run_saved_engine(folder: str) -> Iterator[str]:
    """Runs in a child, where only the embedded library can provide the plugin.

    The bundled library is loaded before TensorRT there, so it registers no plugins.
    """
    engine = Engine(Path(folder, "engine").read_bytes(), trusted=True)
    outputs = engine.run_arrays(
        {port.name: load_array(Path(folder, f"{port.name}.npy")) for port in engine.inputs}
    )
    if "torch" in sys.modules:
        raise Error("PyTorch was imported")
    for index, output in enumerate(outputs):
        np.save(path := Path(folder, f"output{index}.npy"), output)
        yield str(path)


def lowered_in_rtx(trial: OpFixture) -> None:
    package = find_builder()
    need(package and not package.takes_plugins, "TensorRT-RTX is not the builder here")
    model = load_model(trial.model)
    try:
        body = built_in_body(model.graph[0], standard_opset(model))
    except Error as reason:
        raise NotRun(str(reason)) from None
    need(body, "only an export gives this op a body")
    lower(model)
    need(not (lacking := unsupported_node(model)), f"TensorRT-RTX lacks {lacking}")
    _build(trial, embed=False)
