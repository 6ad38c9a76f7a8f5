"""Builds variants of a model into fp16 TensorRT engines, and compares their speed and results."""

import argparse
import collections
import functools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

import onnxruntime
from opgraft.base.accuracy import relative_error
from opgraft.graph.edits import remove_unused_opsets
from opgraft.graph.needs import used_ops
from opgraft.graph.tensorrt import prepare
from opgraft.runtimes.trt.context import onnx_dtype
from opgraft.runtimes.trt.package import require_builder
from opgraft.tools.bench.timing import time_on_gpu

Inputs = Sequence[Tensor]
Metric = Callable[[Inputs, Inputs], float]
_MAX_SETS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--level", type=int, default=3, help="the builder's optimisation level")
    parser.add_argument("--profile", action="store_true", help="show the time of each layer")
    parser.add_argument(
        "--strongly-typed",
        action="store_true",
        help="choose types as `opgraft engine --fp16` does, instead of as `trtexec --fp16` does",
    )


def exported(model: torch.nn.Module, inputs: Inputs) -> ir.Model:
    """Exports at fixed shapes, with the exporter whose opset TensorRT 8.6 reads."""
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = f"{folder}/model.onnx"
        torch.onnx.export(model, tuple(inputs), path, dynamo=False, opset_version=17)
        return folded(ir.load(path))


def folded(model: ir.Model) -> ir.Model:
    """Folds constants such as position embeddings with ONNX Runtime, as is customary."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = path = f"{folder}/model.onnx"
        onnxruntime.InferenceSession(
            ir.to_proto(_without_float64(model)).SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            disabled_optimizers=["MatMulAddFusion"],
        )
        result = ir.load(path)
    remove_unused_opsets(result)
    return result


def _without_float64(model: ir.Model) -> ir.Model:
    """The exporter promotes some quotients to float64, which TensorRT reads as fp32 anyway."""
    for node in model.graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.DOUBLE:
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        tensor = node.attributes.get_tensor("value")
        if tensor is not None and tensor.dtype == ir.DataType.DOUBLE:
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(tensor.numpy().astype("f")))
    return model


def _load_libraries(owner: Any, model: ir.Model, loaded: set[str]) -> None:
    for path in {str(op.library_path) for op in used_ops(model)} - loaded:
        require_builder().api.load_library(owner, path)
        loaded.add(path)


class EngineLoader:
    def __init__(self) -> None:
        package = require_builder()
        package.trt.init_libnvinfer_plugins(package.logger, "")
        self._trt, self._runtime = package.trt, package.trt.Runtime(package.logger)
        self._libraries: set[str] = set()

    def load(self, plan: bytes, model: ir.Model) -> "Engine":
        _load_libraries(self._runtime, model, self._libraries)
        return Engine(self._trt, self._runtime.deserialize_cuda_engine(plan), model)


class EngineBuilder:
    """Builds engines with one timing cache, so that the variants' common layers are equal."""

    def __init__(self, level: int = 3, strongly_typed: bool = False) -> None:
        self.package = package = require_builder()
        self._loader, self._builder = EngineLoader(), package.trt.Builder(package.logger)
        self._cache = self._builder.create_builder_config().create_timing_cache(b"")
        self._libraries: set[str] = set()
        self._level = level
        self._is_strong = strongly_typed or not hasattr(package.trt.BuilderFlag, "FP16")

    def build(self, model: ir.Model) -> "Engine":
        """`model` is in fp32, with fixed shapes. The engine's inputs and outputs stay fp32."""
        start = time.perf_counter()
        engine = self._loader.load(self.serialize(model), model)
        engine.build_seconds = time.perf_counter() - start
        return engine

    def serialize(self, model: ir.Model) -> bytes:
        trt, api = self.package.trt, self.package.api
        _load_libraries(self._builder, model := model.clone(), self._libraries)
        ops = prepare(model, self.package.version, "fp16" if self._is_strong else None).ops
        is_explicit = self._is_strong or self.package.version.major == 8
        network = (
            api.create_network(self._builder) if is_explicit else self._builder.create_network()
        )
        parser = trt.OnnxParser(network, self.package.logger)
        if not parser.parse(ir.to_proto(model).SerializeToString()):
            raise RuntimeError(parser.get_error(0).desc())
        config = self._builder.create_builder_config()
        if self._level > 0:  # Level 0 times nothing.
            config.set_timing_cache(self._cache, ignore_mismatch=False)
        config.set_tactic_sources(config.get_tactic_sources() & ~_library_tactics(trt))
        if api.has_optimization_levels:
            config.builder_optimization_level = self._level
        if self._is_strong:
            api.configure(config, network, ops)
        else:
            _allow_fp16(trt, config, network)
        if (plan := self._builder.build_serialized_network(network, config)) is None:
            raise RuntimeError(self.package.take_errors())
        return bytes(plan)


def _allow_fp16(trt: Any, config: Any, network: Any) -> None:
    """Convolutions are also pinned to fp16, so that the builder need not time their fp32 forms."""
    config.set_flag(trt.BuilderFlag.FP16)
    for layer in network:
        if layer.type == trt.LayerType.CONVOLUTION:
            layer.precision = trt.float16
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def _library_tactics(trt: Any) -> int:
    """cuBLAS and cuDNN, which TensorRT 10 no longer uses by default."""
    sources = (getattr(trt.TacticSource, name, None) for name in ("CUBLAS", "CUBLAS_LT", "CUDNN"))
    return sum(1 << int(each) for each in sources if each is not None)


class Engine:
    """Call it on CUDA tensors, in the order of the model's inputs."""

    def __init__(self, trt: Any, engine: Any, model: ir.Model) -> None:
        self._trt, self._engine, self.build_seconds = trt, engine, 0.0
        self._context = engine.create_execution_context()
        self._inputs = [value.name for value in model.graph.inputs]
        self._outputs = [value.name for value in model.graph.outputs]
        self.num_layers = engine.num_layers

    def __call__(self, *inputs: Tensor, context: Any = None) -> list[Tensor]:
        context = context or self._context
        outputs = list(map(self._allocate, self._outputs))
        for name, tensor in zip(self._inputs + self._outputs, [*inputs, *outputs], strict=True):
            context.set_tensor_address(name, tensor.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("the engine failed to run")
        return outputs

    def _allocate(self, name: str | None) -> Tensor:
        dtype = getattr(torch, onnx_dtype(self._engine.get_tensor_dtype(name)).numpy().name)
        return torch.empty(tuple(self._engine.get_tensor_shape(name)), dtype=dtype, device="cuda")

    def microseconds(self, inputs: Inputs) -> float:
        """The median of CUDA-graph replays, over copies of the inputs that exceed the L2 cache."""
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        count = min(2 + cache_bytes // sum(x.nbytes for x in inputs), _MAX_SETS)
        return time_on_gpu(self, [[x.clone() for x in inputs] for _ in range(count)])

    def layer_times(self, inputs: Inputs, runs: int = 10) -> dict[str, float]:
        """Microseconds by layer, from IProfiler. Its events add a few microseconds to each."""
        times: dict[str, float] = collections.defaultdict(float)

        class Profiler(self._trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times[name] += milliseconds * 1e3 / runs

        context = self._engine.create_execution_context()
        self(*inputs, context=context)
        context.profiler = _kept = Profiler()
        for _ in range(runs):
            self(*inputs, context=context)
        torch.cuda.synchronize()
        return dict(times)

    def kernel_times(self, inputs: Inputs) -> list[tuple[str, float]]:
        """Microseconds by kernel, in order. This also looks inside TensorRT's fused layers."""
        self(*inputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            self(*inputs)
            torch.cuda.synchronize()
        kernels = [x for x in trace.events() or () if x.device_type.name == "CUDA"]
        return [(x.name, x.device_time) for x in sorted(kernels, key=lambda x: x.time_range.start)]


def largest_error(found: Inputs, expected: Inputs) -> float:
    """The largest relative L2 error among the outputs."""
    return max(relative_error(a.numpy(), b.numpy()) for a, b in zip(found, expected, strict=True))


def report(
    name: str,
    engine: Engine,
    inputs: Inputs,
    expected: Inputs,
    profile: bool,
    error_of: Metric = largest_error,
) -> None:
    error = error_of([each.cpu() for each in engine(*inputs)], expected)
    print(
        f"{name:18}{engine.microseconds(inputs):9.1f} us   error {error:.1e}"
        f"   {engine.num_layers} layers, built in {engine.build_seconds:.0f} s",
        flush=True,
    )
    if profile:
        for title, rows in (
            ("layer", engine.layer_times(inputs).items()),
            ("kernel", engine.kernel_times(inputs)),
        ):
            for row, microseconds in rows:
                print(f"    {title:6}{microseconds:9.1f}  {row:.130}")


def compare(
    variants: Mapping[str, Callable[[], ir.Model]],
    inputs: Inputs,
    expected: Inputs,
    args: argparse.Namespace,
    error_of: Metric = largest_error,
) -> None:
    """Builds and reports each variant. `args` has the options of `add_arguments`."""
    builder = _builder_for(args.level, args.strongly_typed)
    print(f"{torch.cuda.get_device_name()}, {builder.package}, optimisation level {args.level}")
    inputs = [each.cuda() for each in inputs]
    for name, make in variants.items():
        report(name, builder.build(make()), inputs, expected, args.profile, error_of)


_builder_for = functools.cache(EngineBuilder)
