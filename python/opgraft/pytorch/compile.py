"""opgraft.compile: a PyTorch model as a module that runs on TensorRT or ONNX Runtime."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.paths import StrPath
from opgraft.graph.files import save_model
from opgraft.graph.needs import recorded_libraries
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.engine_module import EngineModule
from opgraft.pytorch.export import export_program
from opgraft.pytorch.graft import maybe_grafted
from opgraft.pytorch.ranges import profile_of
from opgraft.pytorch.session_module import SessionModule
from opgraft.runtimes import ort
from opgraft.runtimes.ort import MODEL_FILE
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.compare import compare_outputs, default_tolerance, output_choices
from opgraft.runtimes.trt.package import find_builder, require_builder
from opgraft.runtimes.trt.profile import Profile

BACKENDS = ("auto", "tensorrt", "onnxruntime")
logger = logging.getLogger("opgraft")


class CompiledModule(torch.nn.Module):
    """A compiled model, called like the original. `backend` is "tensorrt" or "onnxruntime"."""

    def __init__(
        self,
        runner: EngineModule | SessionModule,
        description: str,
        args: tuple[Any, ...],
        program: Any,
    ) -> None:
        super().__init__()
        self.runner = runner
        self.backend = "tensorrt" if isinstance(runner, EngineModule) else "onnxruntime"
        self.description = description
        self._inputs = _signature(pytree.tree_leaves(args))
        self.output_spec = program.exported_program.call_spec.out_spec
        self.needs = recorded_libraries(program.model)

    def forward(self, *args: Any) -> Any:
        # Flattening takes longer than a small kernel, so plain tensors skip it.
        is_flat = all(isinstance(arg, torch.Tensor) for arg in args)
        if (given := _signature(args if is_flat else pytree.tree_leaves(args))) != self._inputs:
            raise Error(
                f"the model was compiled for ({', '.join(self._inputs)}), got ({', '.join(given)})"
            )
        outputs = self.runner(*(args if is_flat else tensors_in(args)))
        if self.output_spec.is_leaf():
            return outputs
        return pytree.tree_unflatten(as_tuple(outputs), self.output_spec)

    def save(self, path: StrPath) -> None:
        """Writes the engine as a plan file, which `EngineModule.load` opens."""
        if not isinstance(self.runner, EngineModule):
            raise Error("save() needs a TensorRT engine; opgraft.export writes the ONNX file")
        self.runner.save(path)

    def extra_repr(self) -> str:
        return self.description


def _signature(leaves: Sequence[Any]) -> list[str]:
    """Describes each argument. Non-tensors are described by value, since they became constants."""
    return [
        f"{leaf.dim()}-D {leaf.dtype}" if isinstance(leaf, torch.Tensor) else repr(leaf)
        for leaf in leaves
    ]


def compile(
    model: torch.nn.Module,
    args: Any,
    backend: str = "auto",
    *,
    dynamic_shapes: Any = None,
    graft: bool | Mapping[str, Any] = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    profile: Profile | None = None,
    tolerance: float | None = None,
    cuda_graphs: bool = False,
    check: bool = True,
    **build_options: Any,
) -> CompiledModule:
    """Compiles a model for TensorRT or ONNX Runtime, and returns it as a module.

    `backend="auto"` uses TensorRT if it runs here and accepts the model, else ONNX Runtime.

    `graft` applies `opgraft.graft` for that backend first, and may hold its keyword arguments.
    From `profile` on, the arguments are for TensorRT: `profile` overrides the ranges in
    `dynamic_shapes`, `tolerance` bounds the engine's relative error on `args`, `check=False`
    skips that comparison, and `build_options` are the fields of `BuildOptions`.
    """
    if backend not in BACKENDS:
        raise Error(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    options = BuildOptions(**build_options)
    if backend == "tensorrt":
        require_builder()
    args = as_tuple(args)

    def exported(target: str) -> Any:
        return export_program(
            maybe_grafted(model, args, graft, target=target),
            args,
            dynamic_shapes,
            warn=False,
            input_names=input_names,
            output_names=output_names,
        )

    runner: EngineModule | SessionModule
    obstacle = why_not_tensorrt() if backend == "auto" else None
    if backend != "onnxruntime" and not obstacle:
        program = exported("tensorrt")
        try:
            runner, notes = _on_tensorrt(program, profile or {}, options, cuda_graphs)
            if check:
                usual = default_tolerance(program.model, options.precision)
                bound = usual if tolerance is None else tolerance
                notes.append(_compare(runner, model, args, bound, output_choices(program.model)))
        except Error as refusal:
            if backend == "tensorrt":
                raise
            obstacle = str(refusal)
    if backend == "onnxruntime" or obstacle:
        program = exported("onnxruntime")
        runner = _on_onnx_runtime(program, args)
        notes = [ort.describe(runner.session), *filter(None, [obstacle])]
        notes += [f"{options.precision} takes effect on TensorRT only"] if options.precision else []

    description = "; ".join(notes)
    logger.log(
        logging.WARNING if notes[1:] or backend == "auto" else logging.INFO,
        "opgraft: compiled for %s",
        description,
    )
    return CompiledModule(runner, description, args, program)


def _on_onnx_runtime(program: Any, args: tuple[Any, ...]) -> SessionModule:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(program.model, Path(folder, MODEL_FILE))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    return SessionModule(files, next((tensor.device for tensor in tensors_in(args)), None))


def _on_tensorrt(
    program: Any, profile: Profile, options: BuildOptions, cuda_graphs: bool
) -> tuple[EngineModule, list[str]]:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(program.model, path := Path(folder, MODEL_FILE))
        built = build_engine(path, profile_of(program, profile), options)
    graph = program.model.graph
    names = [value.name for value in (*graph.inputs, *graph.outputs)]
    runner = EngineModule(built.plan, trusted=True, cuda_graphs=cuda_graphs, port_names=names)
    return runner, [str(require_builder()), *built.notes]


def why_not_tensorrt() -> str | None:
    package = find_builder()
    if package is None:
        return "TensorRT is not installed"
    return package.why_it_cannot_run() or (
        None if torch.cuda.is_available() else "PyTorch has no CUDA"
    )


def _compare(
    runner: EngineModule,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    tolerance: float,
    choices: set[str],
) -> str:
    if obstacle := why_not_tensorrt():
        return f"not compared with the model: {obstacle}"
    with torch.no_grad():
        expected = [to_numpy(tensor) for tensor in tensors_in(model(*cloned(args)))]
    found = as_tuple(runner(*(tensor.cuda() for tensor in tensors_in(args))))
    names = [port.name for port in runner.engine().outputs]
    finding = compare_outputs(
        dict(zip(names, map(to_numpy, found), strict=True)), expected, tolerance, choices
    )
    if finding.status == "failed":
        raise Error(f"the engine differs from the model: {finding.detail}; check=False accepts it")
    return finding.detail
