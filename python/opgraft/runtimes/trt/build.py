"""From an ONNX file to a serialized engine."""

import dataclasses
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from opgraft._core import Error
from opgraft.graph.files import load_model
from opgraft.graph.lower import lower
from opgraft.graph.needs import used_ops
from opgraft.graph.nodes import all_nodes, label
from opgraft.graph.precision import reduce_precision
from opgraft.op import Op
from opgraft.paths import StrPath, written_whole
from opgraft.runtimes.trt.flavour import Flavour, require_builder, severity_of
from opgraft.runtimes.trt.label import Label
from opgraft.runtimes.trt.profile import Profile
from opgraft.runtimes.trt.progress import make_monitor

# The parser turns these into plugin layers, on which TensorRT-RTX aborts the process.
_PLUGIN_BACKED = ("RoiAlign", "DeformConv")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions:
    precision: str | None = None
    """Either "fp16" or "bf16" narrows an fp32 model. Otherwise the graph's own types hold."""
    embed: bool = True
    """Whether the op libraries go into the engine."""
    timing_cache: StrPath | None = None
    workspace_bytes: int | None = None
    progress: bool | None = None
    """By default, on a terminal."""
    log_level: Any = None
    """Such as "INFO": TensorRT's messages of this severity or worse go to standard error."""

    def __post_init__(self) -> None:
        severity_of(self.log_level)


@dataclasses.dataclass(frozen=True)
class Built:
    plan: bytes
    label: Label
    notes: list[str]


def build_engine(path: StrPath, profile: Profile, options: BuildOptions) -> Built:
    flavour = require_builder()
    flavour.logger.shown = severity_of(options.log_level)
    try:
        return _build(flavour, path, profile, options)
    finally:
        flavour.logger.shown = severity_of(None)


def _build(flavour: Flavour, path: StrPath, profile: Profile, options: BuildOptions) -> Built:
    trt = flavour.trt
    model = load_model(path)
    ops, notes = _prepare(model, flavour, options)
    engine_label = Label(
        flavour.module,
        {str(op.name): op.library_path.name for op in ops},
        options.embed and bool(ops),
    )

    flavour.take_errors()
    builder = trt.Builder(flavour.logger)
    config = builder.create_builder_config()
    if flavour.takes_plugins:
        trt.init_libnvinfer_plugins(flavour.logger, "")
    libraries = sorted({str(op.library_path) for op in ops})
    registry = builder.get_plugin_registry()
    for library in libraries:
        if registry.load_library(library) is None:
            raise Error(f"{flavour} cannot load {library}: {flavour.take_errors()}")
    if engine_label.embedded:
        config.plugins_to_serialize = libraries

    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, flavour.logger)  # It owns the weights until the build ends.
    _parse(flavour, parser, model, Path(path))
    network.name = engine_label.encode()
    _add_profile(builder, config, network, profile)
    if options.workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
    monitor = make_monitor(trt)
    if sys.stderr.isatty() if options.progress is None else options.progress:
        config.progress_monitor = monitor
    cache = _open_timing_cache(config, options.timing_cache, notes)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise Error(f"{flavour} cannot build {path}: {flavour.take_errors() or 'it was stopped'}")
    if options.timing_cache is not None:
        with written_whole(options.timing_cache) as draft:
            draft.write_bytes(bytes(cache.serialize()))
    return Built(bytes(plan), engine_label, notes)


def _prepare(
    model: ir.Model, flavour: Flavour, options: BuildOptions
) -> tuple[list[Op], list[str]]:
    """Rewrites the model for this TensorRT. Returns the ops that become plugins, and notes."""
    # A body is written for its node's types, so it has to be inlined before those change.
    lowered = {} if flavour.takes_plugins else lower(model)
    if options.precision:
        reduce_precision(model, options.precision)
    if not flavour.takes_plugins:
        for node in all_nodes(model):
            if node.op_type in _PLUGIN_BACKED:
                raise Error(
                    f"{label(node)} ({node.op_type}) needs a plugin, which {flavour} does not take"
                )
        names = ", ".join(lowered)
        return [], [f"{flavour} takes no plugins, so {names} became standard ONNX"] if names else []

    ops = used_ops(model)
    for op in ops:
        if "cuda" not in op.schema.devices:
            raise Error(
                f"{op.name} has no CUDA kernel: build its library with nvcc, or lower the model"
            )
        # Before 10.7 the parser prefers a function to a plugin.
        model.functions.pop((op.name.domain, op.name.name, ""), None)
    RemoveUnusedFunctionsPass()(model)
    return ops, []


def _parse(flavour: Flavour, parser: Any, model: ir.Model, path: Path) -> None:
    if parser.parse(ir.to_proto(model).SerializeToString(), str(path.absolute())):
        return
    problems = []
    for index in range(parser.num_errors):
        problem = parser.get_error(index)
        node = (
            f"node {problem.node_name()!r} ({problem.node_operator()}): "
            if problem.node() >= 0
            else ""
        )
        problems.append(node + " ".join(problem.desc().split()))
    logged = flavour.take_errors()
    # What a plugin has to say reaches the logger only.
    causes = [part for part in logged.split("; ") if "must " in part and "\n" not in part]
    raise Error(f"{flavour} cannot parse {path}: {'; '.join([*problems, *causes]) or logged}")


def _add_profile(builder: Any, config: Any, network: Any, profile: Profile) -> None:
    inputs = {}
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        inputs[tensor.name] = tensor
    if unknown := [name for name in profile if name not in inputs]:
        raise Error(f"the model has the inputs {', '.join(inputs)}, got a shape for {unknown[0]!r}")

    trt_profile = builder.create_optimization_profile()
    for name, tensor in inputs.items():
        declared = tuple(tensor.shape)
        if name not in profile:
            if -1 in declared or tensor.is_shape_tensor:
                raise Error(
                    f"input {name!r} of shape {list(declared)} is dynamic: "
                    "give its min, opt and max"
                )
        elif tensor.is_shape_tensor:
            trt_profile.set_shape_input(name, *map(list, profile[name]))
        else:
            for shape in profile[name]:
                if len(shape) != len(declared) or any(
                    d not in (-1, s) for d, s in zip(declared, shape, strict=True)
                ):
                    raise Error(f"input {name!r} must fit {list(declared)}, got {list(shape)}")
            trt_profile.set_shape(name, *profile[name])
    config.add_optimization_profile(trt_profile)


def _open_timing_cache(config: Any, path: StrPath | None, notes: list[str]) -> Any:
    if path is None:
        return None
    if Path(path).is_file():
        cache = config.create_timing_cache(Path(path).read_bytes())
        if cache is not None and config.set_timing_cache(cache, ignore_mismatch=False):
            return cache
        notes.append(f"{path} is damaged, or from another GPU or TensorRT, so it was started anew")
    cache = config.create_timing_cache(b"")
    config.set_timing_cache(cache, ignore_mismatch=False)
    return cache
