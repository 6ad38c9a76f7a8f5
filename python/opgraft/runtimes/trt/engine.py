"""Loads an engine and runs it, on whatever memory the caller has. It needs no PyTorch."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft import _core
from opgraft._core import Error
from opgraft.library import load
from opgraft.paths import StrPath
from opgraft.runtimes.trt.context import Context, Port
from opgraft.runtimes.trt.flavour import Flavour, load_flavour
from opgraft.runtimes.trt.label import Label, read_label

_DTYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN"}


class Engine:
    """An engine with an embedded library runs code of its author's: it loads only if `trusted`."""

    def __init__(
        self, plan: bytes, libraries: Sequence[StrPath] = (), trusted: bool = False
    ) -> None:
        label = read_label(plan) or Label()
        paths = _needed_libraries(label, libraries, trusted)
        self.flavour = _flavour_for(label)
        if obstacle := self.flavour.why_it_cannot_run():
            raise Error(obstacle)
        trt = self.flavour.trt
        self.flavour.take_errors()
        if self.flavour.module == "tensorrt":
            trt.init_libnvinfer_plugins(self.flavour.logger, "")
        self._runtime = runtime = trt.Runtime(self.flavour.logger)
        runtime.engine_host_code_allowed = trusted
        registry = runtime.get_plugin_registry()
        for path in paths:
            registry.load_library(path)
        self._engine = engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise Error(f"{self.flavour} cannot load the engine: {self.flavour.take_errors()}")

        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        for index in range(engine.num_io_tensors):
            name = engine.get_tensor_name(index)
            dtype = engine.get_tensor_dtype(name).name
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            port = Port(name, ir.DataType[_DTYPES.get(dtype, dtype)], on_host)
            (self.inputs if is_input else self.outputs).append(port)

    def new_context(self) -> Context:
        engine = self._engine
        context = engine.create_execution_context()
        if context is None:
            raise Error(f"{self.flavour} cannot make a context: {self.flavour.take_errors()}")
        return Context(self.flavour, context, self.inputs, self.outputs)

    def run_arrays(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        def allocate(size: int) -> tuple[_core.GpuBuffer, int]:
            buffer = _core.GpuBuffer(size)
            return buffer, buffer.address

        held, inputs = [], []
        for port in self.inputs:
            array = np.require(arrays[port.name], port.dtype.numpy(), requirements="C")
            memory, address = (
                (array, array.ctypes.data) if port.on_host else allocate(array.nbytes or 1)
            )
            if not port.on_host:
                _core.gpu_copy(address, array.ctypes.data, array.nbytes)
            held.append(memory)
            inputs.append((array.shape, address))
        results = []
        context = self.new_context()
        for output in context.run(inputs, allocate, stream=0):
            results.append(result := np.empty(output.shape, output.port.dtype.numpy()))
            source = output.memory.ctypes.data if output.port.on_host else output.memory.address
            _core.gpu_copy(result.ctypes.data, source, result.nbytes)
        return results


def _needed_libraries(label: Label, libraries: Sequence[StrPath], trusted: bool) -> list[str]:
    given = {str(load(library).path) for library in libraries}
    files = ", ".join(sorted(set(label.ops.values())))
    if label.embedded:
        if not trusted:
            raise Error(
                f"the engine holds native code ({files}): load it as trusted if you trust its maker"
            )
        return []
    return sorted(given | {str(op.library_path) for op in label.needed_ops()})


def _flavour_for(label: Label) -> Flavour:
    modules = ["tensorrt", "tensorrt_lean"] if label.module == "tensorrt" else [label.module]
    if flavour := next(filter(None, map(load_flavour, modules)), None):
        return flavour
    raise Error(f"the engine needs the Python package {label.module}, which is not installed")
