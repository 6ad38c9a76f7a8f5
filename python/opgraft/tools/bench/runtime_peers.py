"""Runs a case in TensorRT and in ONNX Runtime, from the file that PyTorch's exporter writes."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor

from opgraft._core import Error
from opgraft.bundled.common.plugin_peer import PluginPeer
from opgraft.graph.files import load_model
from opgraft.graph.tensorrt.bundled_ops import graft_blockers
from opgraft.graph.tensorrt.target import Target
from opgraft.pytorch.arrays import from_numpy, to_numpy
from opgraft.pytorch.dtypes import FROM_TORCH
from opgraft.pytorch.export import OPSET, AsModule
from opgraft.pytorch.removal.legacy import without_graph_dumps
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.package import require_builder
from opgraft.tools.bench.bound_session import BoundSession
from opgraft.tools.bench.contender import Contender
from opgraft.tools.bench.model import default_target
from opgraft.tools.bench.row import ONNX_RUNTIME, TENSORRT
from opgraft.tools.bench.timed_engine import TimedEngine
from opgraft.tools.bench.timing import time_on_cpu

Loader = Callable[[Path, Sequence[Tensor]], Contender]


def runtimes_for(device: str, dtype: torch.dtype) -> dict[str, Loader]:
    if device == "cpu":  # In other types it would time its casts to fp32.
        return {ONNX_RUNTIME: _on_cpu_provider} if dtype == torch.float32 else {}
    found: dict[str, Loader] = {TENSORRT: _on_tensorrt} if default_target() == "tensorrt" else {}
    return found | ({ONNX_RUNTIME: _on_cuda_provider} if ort.has_cuda() else {})


def export(
    function: Callable[..., Any], inputs: Sequence[Tensor], path: Path, may_trace: bool
) -> Path:
    """Inputs are named by their position, since the exporter may drop those that are unused.

    With `may_trace`, the TorchScript exporter is tried first. It takes milliseconds instead of
    seconds, and accepts sizes that depend on the data.
    """
    names = [f"input{index}" for index in range(len(inputs))]
    options: dict[str, Any] = {"opset_version": OPSET, "verbose": False, "input_names": names}
    write = functools.partial(torch.onnx.export, AsModule(function).eval(), tuple(inputs), path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about other shapes, which the file never gets.
        if may_trace:
            with contextlib.suppress(RuntimeError), without_graph_dumps():
                write(dynamo=False, **options)
                return path
        write(dynamo=True, external_data=False, **options)
    return path


def check_is_stock(path: Path, target: Target) -> None:
    """Raises if the engine of a peer's file would get one of opgraft's ops, and so be no peer."""
    if grafted := graft_blockers(load_model(path), target):
        raise Error(f"its {grafted[0].node.op_type} would be written {grafted[0].detail}")


def of_plugin(peer: PluginPeer, inputs: Sequence[Tensor], path: Path) -> Contender:
    def described(name: str, dtype: torch.dtype, shape: Any = None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, FROM_TORCH[dtype], shape)

    given = [
        described(f"input{index}", x.dtype if x.is_floating_point() else torch.int32, x.shape)
        for index, x in enumerate(inputs)
    ]
    outputs = [
        described(f"output{index}", inputs[0].dtype if kind == "float" else torch.int32)
        for index, kind in enumerate(peer.outputs)
    ]
    names = [[each.name for each in values] for values in (given, outputs)]
    node = helper.make_node(peer.op_type, names[0], names[1], domain="trt.plugins")
    node.attribute.extend(helper.make_attribute(*pair) for pair in peer.attributes.items())
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("trt.plugins", 1)]
    graph = helper.make_graph([node], "peer", given, outputs)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    engine = _on_tensorrt(path, inputs)
    return dataclasses.replace(
        engine,
        result=engine.result[peer.checked],
        expected=lambda exact: peer.expected(exact, *inputs),
    )


def _chosen(ports: Sequence[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    return [inputs[int(port.name.removeprefix("input"))] for port in ports]


@functools.cache
def _idle_builder() -> Any:
    """While one builder lives, TensorRT keeps its kernels loaded, which saves seconds a build."""
    package = require_builder()
    return package.trt.Builder(package.logger)


def _on_tensorrt(path: Path, inputs: Sequence[Tensor]) -> Contender:
    _idle_builder()
    timed = TimedEngine(build_engine(path, {}, BuildOptions(embed=False, progress=False)).plan)
    choose = functools.partial(_chosen, timed.engine.inputs)
    return Contender(
        timed.run(choose(inputs)), lambda timer, sets: timed.time(timer, list(map(choose, sets)))
    )


def _feeds(session: Any, inputs: Sequence[Tensor]) -> dict[str, Any]:
    ports = session.get_inputs()
    return {port.name: to_numpy(x) for port, x in zip(ports, _chosen(ports, inputs), strict=True)}


def _on_cuda_provider(path: Path, inputs: Sequence[Tensor]) -> Contender:
    bound = BoundSession(path, on_gpu_only=True)
    choose = functools.partial(_chosen, bound.session.get_inputs())
    return Contender(
        list(map(from_numpy, ort.run(bound.session, _feeds(bound.session, inputs)))),
        lambda timer, sets: bound.time(timer, list(map(choose, sets))),
    )


def _on_cpu_provider(path: Path, inputs: Sequence[Tensor]) -> Contender:
    options = ort.quiet_options()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.session(path, providers=["CPUExecutionProvider"], options=options)
    return Contender(
        list(map(from_numpy, ort.run(session, _feeds(session, inputs)))),
        lambda _, sets: time_on_cpu(session.run, [(None, _feeds(session, x)) for x in sets]),
    )
