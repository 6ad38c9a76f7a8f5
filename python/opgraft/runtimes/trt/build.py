"""Builds a serialized TensorRT engine from an ONNX file."""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.paths import StrPath, atomic_write
from opgraft.graph.aliases import aliased_inputs, in_place_outputs
from opgraft.graph.files import is_too_large, load_model, save_model
from opgraft.graph.lower import lower
from opgraft.graph.nodes import all_nodes, label
from opgraft.graph.precision import reduce_precision
from opgraft.graph.tensorrt import Prepared, prepare
from opgraft.graph.tensorrt.aliases import works_in_place
from opgraft.graph.tensorrt.blockers import Blocker, find_blockers
from opgraft.graph.tensorrt.misread import spell_out_portably
from opgraft.graph.tensorrt.refused import rewrite_refused_forms
from opgraft.runtimes.trt.context import onnx_dtype
from opgraft.runtimes.trt.label import Label, PortLabel
from opgraft.runtimes.trt.package import (
    TensorRTPackage,
    create_builder,
    require_builder,
    severity_of,
)
from opgraft.runtimes.trt.parsing import ParserError, parse
from opgraft.runtimes.trt.profile import Profile
from opgraft.runtimes.trt.rtx import PLUGIN_BACKED

_MAX_LISTED = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions:
    precision: str | None = None
    """Set it to "fp16" or "bf16" to convert an fp32 model. By default its own types are used."""
    embed: bool = True
    """Whether the op libraries go into the engine."""
    timing_cache: StrPath | None = None
    workspace_bytes: int | None = None
    progress: bool | None = None
    """Whether to show progress bars. By default they are shown on a terminal."""
    log_level: Any = None
    """Such as "INFO": TensorRT's messages of this severity or worse go to standard error."""
    optimization_level: int | None = None
    """From 0, which builds fastest, to 5. TensorRT's default is 3."""

    def __post_init__(self) -> None:
        severity_of(self.log_level)
        if self.optimization_level not in (None, *range(6)):
            raise Error(f"the optimisation level must be 0 to 5, got {self.optimization_level!r}")


@dataclasses.dataclass(frozen=True)
class BuiltEngine:
    """A serialized engine, its label, and notes for the user."""

    plan: bytes
    label: Label
    notes: list[str]


def build_engine(path: StrPath, profile: Profile, options: BuildOptions) -> BuiltEngine:
    package = require_builder()
    package.logger.shown = severity_of(options.log_level)
    try:
        with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
            return _build(package, Path(path), profile, options, Path(folder))
    finally:
        package.logger.shown = severity_of(None)


def _build(
    package: TensorRTPackage, path: Path, profile: Profile, options: BuildOptions, scratch: Path
) -> BuiltEngine:
    trt, api = package.trt, package.api
    model = load_model(path)
    # For TensorRT 8, preparing renames the nodes, after which their ops are not found.
    in_place, aliased = in_place_outputs(model), aliased_inputs(model)
    prepared = _prepare(model, package, options.precision)
    ops, notes = prepared.ops, prepared.notes
    embeds = options.embed and bool(ops)
    if embeds and not api.can_embed:
        embeds = False
        notes.append(f"{package} cannot embed libraries, so they are needed to load the engine")

    package.take_errors()
    builder = create_builder(package)
    config = builder.create_builder_config()
    libraries = sorted({str(op.library_path) for op in ops})
    for library in libraries:
        if not api.load_library(builder, library):
            cause = package.take_errors() or "it was built by an older opgraft, so rebuild it"
            raise Error(f"{package} cannot load {library}: {cause}")
    if embeds:
        config.plugins_to_serialize = libraries

    network = api.create_network(builder)
    parser = trt.OnnxParser(network, package.logger)  # It owns the weights until the build ends.
    blockers = find_blockers(model, package.target)
    if errors := _parse(package, parser, model, path, scratch):
        said = "; ".join(map(str, errors))
        raise Error(f"{package} cannot parse {path}: {said}{_in_the_way(blockers)}")
    _add_profile(builder, config, network, profile)
    files = {str(op.name): op.library_path.name for op in ops}
    overwritten = []
    if works_in_place(package.version, ops):
        api.allow_aliases(config)
        overwritten = aliased
    ports = _describe_ports(model, network, profile)
    engine_label = Label(package.module, files, embeds, *ports, in_place, overwritten)
    if not engine_label.fits:
        engine_label = dataclasses.replace(engine_label, inputs=[], outputs=[])
        notes.append("there are too many inputs and outputs to record their order and 64-bit types")
    network.name = engine_label.encode()
    api.configure(config, network, ops)
    if options.workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
    if options.optimization_level is not None and api.has_optimization_levels:
        config.builder_optimization_level = options.optimization_level
    elif options.optimization_level is not None:
        notes.append(f"{package} has no optimisation levels")
    shows_progress = sys.stderr.isatty() if options.progress is None else options.progress
    _monitor = api.show_progress(config) if shows_progress else None
    cache = _open_timing_cache(config, options.timing_cache, notes)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        said = package.take_errors() or "it was stopped"
        raise Error(f"{package} cannot build {path}: {said}{_in_the_way(blockers)}")
    notes += [f"{package} may be wrong at {x}" for x in blockers if x.effect != "refused"]
    if options.timing_cache is not None:
        with atomic_write(options.timing_cache) as draft:
            draft.write_bytes(bytes(cache.serialize()))
    return BuiltEngine(bytes(plan), engine_label, notes)


def _prepare(model: ir.Model, package: TensorRTPackage, precision: str | None) -> Prepared:
    if package.takes_plugins:
        prepared = prepare(model, package.version, precision)
        for op in prepared.ops:
            if "cuda" not in op.schema.devices:
                raise Error(
                    f"{op.name} has no CUDA kernel: build its library with nvcc, or lower the model"
                )
        return prepared

    # A body is written for its node's types, so it has to be inlined before those change.
    names = ", ".join(lower(model))
    rewrite_refused_forms(model)
    if precision:
        reduce_precision(model, precision)
    spell_out_portably(model)
    for node in all_nodes(model):
        if node.op_type in PLUGIN_BACKED:
            raise Error(
                f"{label(node)} ({node.op_type}) needs a plugin, which {package} does not take"
            )
    return Prepared(
        [], [f"{package} takes no plugins, so {names} became standard ONNX"] * bool(names)
    )


def _parse(
    package: TensorRTPackage, parser: Any, model: ir.Model, path: Path, scratch: Path
) -> list[ParserError]:
    if is_too_large(model):
        save_model(model, path := scratch / "model.onnx")
        model = load_model(path)
    return parse(package, parser, model, path)


def _in_the_way(blockers: list[Blocker]) -> str:
    """TensorRT stops at its first error, so a failure also lists what the tables know."""
    listed = [str(each) for each in blockers[:_MAX_LISTED]]
    if more := len(blockers) - len(listed):
        listed.append(f"and {more} more, which `opgraft doctor` lists")
    return f". In the way: {'; '.join(listed)}" if listed else ""


def _describe_ports(
    model: ir.Model, network: Any, profile: Profile
) -> tuple[list[PortLabel], list[PortLabel]]:
    declared = {value.name: value.dtype for value in (*model.graph.inputs, *model.graph.outputs)}

    def describe(tensor: Any) -> PortLabel:
        own = onnx_dtype(tensor.dtype)
        return PortLabel(tensor.name, int(declared.get(tensor.name) or own), int(own))

    inputs = []
    for tensor in map(network.get_input, range(network.num_inputs)):
        shape = list(tensor.shape)
        if tensor.name in profile and not tensor.is_shape_tensor:
            low, _, high = profile[tensor.name]
            shape = [a if a == b else -1 for a, b in zip(low, high, strict=True)]
        inputs.append(
            describe(tensor)._replace(shape=shape, is_shape_tensor=tensor.is_shape_tensor)
        )
    return inputs, list(map(describe, map(network.get_output, range(network.num_outputs))))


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
        notes.append(f"{path} is damaged, or from another GPU or TensorRT, so it was reset")
    cache = config.create_timing_cache(b"")
    config.set_timing_cache(cache, ignore_mismatch=False)
    return cache
