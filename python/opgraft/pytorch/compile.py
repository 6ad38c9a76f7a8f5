"""opgraft.compile: a PyTorch model as a module that runs on TensorRT or ONNX Runtime."""

import dataclasses
import logging
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.paths import StrPath
from opgraft.graph.files import save_model
from opgraft.graph.needs import recorded_libraries
from opgraft.graph.tensorrt.target import Target
from opgraft.pytorch.arguments import as_tuple, one_or_tuple
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.calling import CallForm, Example, describe
from opgraft.pytorch.carried_state import carried_state, container_update
from opgraft.pytorch.engine_module import EngineModule
from opgraft.pytorch.export import export_example
from opgraft.pytorch.export_checks import Export
from opgraft.pytorch.fusing import grafted_for_export
from opgraft.pytorch.input_updates import InputUpdates
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.outputs import (
    absent_outputs,
    as_real,
    complex_outputs,
    output_arrays,
    with_absent,
)
from opgraft.pytorch.padding.outputs import Padding, keep_padding, used_rows
from opgraft.pytorch.ranges import profile_of
from opgraft.pytorch.removal.remover import Goal
from opgraft.pytorch.removal.report import ExportError, Removal, summary_of
from opgraft.pytorch.session_module import SessionModule
from opgraft.pytorch.size_check import SizeReport
from opgraft.pytorch.size_limits import SizeLimit, broken_limit, size_limits
from opgraft.runtimes import ort
from opgraft.runtimes.ort import MODEL_FILE
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.compare import compare_outputs, default_tolerance, output_choices
from opgraft.runtimes.trt.package import find_builder, require_builder
from opgraft.runtimes.trt.profile import Profile, ShapeRange

BACKENDS = ("auto", "tensorrt", "onnxruntime")
Paddings = Sequence[Padding | None] | None  # None without `fixed_size`.
logger = logging.getLogger("opgraft")


class CompiledModule(torch.nn.Module):
    """A compiled model, called like the original. `backend` is "tensorrt" or "onnxruntime"."""

    # Older pickles lack these.
    call_form: CallForm | None = None
    absent_outputs: Sequence[int] = ()
    removals: Sequence[Removal] = ()
    _complex_outputs: Sequence[int] = ()
    _updates = InputUpdates()
    _donated: Sequence[int] = ()
    _paddings: Paddings = None
    _is_positional = True
    _takes_complex = False
    _limits: Sequence[SizeLimit] = ()

    def __init__(
        self,
        runner: EngineModule | SessionModule,
        description: str,
        args: tuple[Any, ...],
        program: Any,
        *,
        kwargs: Mapping[str, Any] | None = None,
        call_form: CallForm | None = None,
        updates: InputUpdates | None = None,
        removals: Sequence[Removal] = (),
        paddings: Paddings = None,
        limits: Sequence[SizeLimit] = (),
    ) -> None:
        super().__init__()
        self.runner = runner
        self.backend = "tensorrt" if isinstance(runner, EngineModule) else "onnxruntime"
        self.description = description
        leaves = pytree.tree_leaves((args, dict(kwargs or {})))
        self._inputs, self._limits = describe(leaves), list(limits)
        self._takes_complex = any(x.is_complex() for x in filter(_is_tensor, leaves))
        self._is_positional, self.call_form = not kwargs, call_form
        self._updates = updates or InputUpdates()
        self._donated = list(self._updates.in_place(program))
        self.output_spec = program.exported_program.call_spec.out_spec
        self.absent_outputs = absent_outputs(program)
        self._complex_outputs = complex_outputs(program)
        self.removals, self._paddings = list(removals), paddings
        self.needs = recorded_libraries(program.model)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        # Matching arguments takes longer than a small kernel, so plain tensors skip it.
        is_plain = self._is_positional and not kwargs and all(map(_is_tensor, args))
        is_known = is_plain and describe(args) == self._inputs
        tensors = args if is_known else self._matched(args, kwargs)
        if self._limits and (excess := broken_limit(self._limits, tensors)):
            if any(each.is_unrolled for each in self.removals):
                raise Error(f"{excess}, and the rewrites hold for those sizes only")
            warnings.warn(f"{excess}, so the result may be wrong", stacklevel=4)
        if self._takes_complex:
            tensors = list(map(as_real, tensors))
        if self._updates.sources:
            outputs = self.runner(*tensors, donate=self._donated)
            self._updates.write_back(tensors, as_tuple(outputs))
        else:
            outputs = self.runner(*tensors)
        if self._paddings is None:
            return self._result(outputs)
        outputs = as_tuple(outputs)
        counts = [each and outputs[each.count_at] for each in self._paddings]
        own = one_or_tuple(outputs[: len(counts)])
        return self._result(own), self._structured(one_or_tuple(counts))

    def _result(self, outputs: Any) -> Any:
        if self._complex_outputs:
            outputs = one_or_tuple(
                [
                    torch.view_as_complex(x) if index in self._complex_outputs else x
                    for index, x in enumerate(as_tuple(outputs))
                ]
            )
        return self._structured(outputs)

    def _structured(self, outputs: Any) -> Any:
        if self.output_spec.is_leaf():
            return outputs
        leaves = with_absent(as_tuple(outputs), self.absent_outputs)
        result = pytree.tree_unflatten(leaves, self.output_spec)
        return result[0] if self._updates.appended else result

    def _matched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.call_form is None and kwargs:
            raise Error("this module was compiled without its parameters' names: compile it again")
        leaves = self.call_form.leaves(args, kwargs) if self.call_form else pytree.tree_leaves(args)
        if (given := describe(leaves)) != self._inputs:
            raise Error(
                f"the model was compiled for ({', '.join(self._inputs)}), got ({', '.join(given)})"
            )
        return list(filter(_is_tensor, leaves))

    def save(self, path: StrPath) -> None:
        """Writes the engine as a plan file, which `EngineModule.load` opens."""
        if not isinstance(self.runner, EngineModule):
            raise Error("save() needs a TensorRT engine; opgraft.export writes the ONNX file")
        self.runner.save(path)

    def extra_repr(self) -> str:
        return self.description


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def compile(
    model: torch.nn.Module,
    args: Any,
    backend: str = "auto",
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    graft: bool | Mapping[str, Any] = False,
    fallback: bool = False,
    fixed_size: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    profile: Profile | None = None,
    tolerance: float | None = None,
    cuda_graphs: bool = False,
    check: bool = True,
    check_sizes: bool = True,
    update_inputs: bool = True,
    **build_options: Any,
) -> CompiledModule:
    """Compiles a model for TensorRT or ONNX Runtime, and returns it as a module.

    `backend="auto"` uses TensorRT if it runs here and accepts the model, else ONNX Runtime.

    `graft` applies `opgraft.graft` for that backend first, and may hold its keyword arguments.
    What is in the way is removed as by `opgraft.export`, which also describes `fallback`.
    `profile`, `tolerance`, `cuda_graphs` and `build_options` are for TensorRT: `profile` overrides
    the ranges in `dynamic_shapes`, `tolerance` bounds the engine's relative error, and
    `build_options` are the fields of `BuildOptions`.

    With `fixed_size`, outputs whose length depends on data are padded, and a call returns
    `(outputs, counts)`. `counts` has the outputs' structure, with None for those not padded.

    The result is compared with the model at other sizes in those ranges, unless `check_sizes` is
    false. A model that keeps state between calls is refused. `check=False` skips all checks.
    What `forward` writes to its arguments is written by the result too, if `update_inputs`.
    """
    if backend not in BACKENDS:
        raise Error(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    options = BuildOptions(**build_options)
    if backend == "tensorrt":
        require_builder()
    example = Example.of(model, args, kwargs)

    def exported(target: str) -> tuple[Export, torch.nn.Module, InputUpdates, SizeReport]:
        """Also returns the model that the export must equal, and the inputs that it updates."""
        grafted, fusion = grafted_for_export(model, example, graft, target=target)
        goal = dataclasses.replace(_goal(target, fallback, check), fixed_size=fixed_size)
        names: dict[str, Any] = {"input_names": input_names, "output_names": output_names}
        result = export_example(grafted, example, dynamic_shapes, False, fusion, goal=goal, **names)
        is_module = isinstance(model, torch.nn.Module)
        if check and is_module and (state := carried_state(model, example, result.program)):
            raise Error(state)
        if check and is_module and (update := container_update(model, example)):
            warnings.warn(update, stacklevel=3)
        if len(result.program.model.graph.inputs) != len(example.tensors()):
            raise Error("compile takes no dynamic integer as an argument: pass it as a tensor")
        expected = model
        updates = InputUpdates.of(result.program) if update_inputs and is_module else InputUpdates()
        if updates.appended:
            expected, grafted = map(updates.returned_by, (model, grafted))
            result = export_example(
                grafted, example, dynamic_shapes, False, fusion, goal=goal, **names
            )
        if result.obstacles:
            logger.warning("opgraft: still in the way: %s", goal.explain(result.obstacles))
        report = result.check(
            expected,
            sizes=check and check_sizes,
            profile=profile,
            on_example=target == "onnxruntime" and not fallback,
        )
        report.raise_if_failed()
        if not fallback:  # That has compared them already, call by call.
            report.warn_of_difference()
        return result, expected, updates, report

    runner: EngineModule | SessionModule
    obstacle = why_not_tensorrt() if backend == "auto" else None
    if backend != "onnxruntime" and not obstacle:
        try:
            result, expected, updates, report = exported("tensorrt")
        except ExportError as refusal:
            # ONNX Runtime may still take it, with a fallback that TensorRT-RTX cannot have.
            if backend == "tensorrt" or not fallback:
                raise
            obstacle = str(refusal)
    if backend != "onnxruntime" and not obstacle:
        program = result.program
        paddings = keep_padding(program.model) if fixed_size else None
        try:
            runner, notes = _on_tensorrt(program, profile or {}, options, cuda_graphs)
            if check:
                usual = default_tolerance(program.model, options.precision)
                bound = usual if tolerance is None else tolerance
                ranges = profile_of(program, profile or {})
                calls = [example, *(x for x in report.compared if _fits(x, program, ranges))]
                choices = output_choices(program.model)
                notes.append(_compare(runner, expected, calls, bound, choices, paddings))
        except Error as refusal:
            if backend == "tensorrt":
                raise
            obstacle = str(refusal)
    if backend == "onnxruntime" or obstacle:
        result, _, updates, report = exported("onnxruntime")
        program = result.program
        paddings = keep_padding(program.model) if fixed_size else None
        runner = _on_onnx_runtime(program, example, updates)
        notes = [ort.describe(runner.session), *filter(None, [obstacle])]
        notes += [f"{options.precision} takes effect on TensorRT only"] if options.precision else []

    notes += filter(None, [summary_of(result.removals)])
    is_notable = notes[1:] or backend == "auto" or report.is_weak
    description = "; ".join(filter(None, [*notes, report.summary()]))
    logger.log(
        logging.WARNING if is_notable else logging.INFO, "opgraft: compiled for %s", description
    )
    has_limits = isinstance(model, torch.nn.Module) and not profile  # A profile overrides them.
    return CompiledModule(
        runner,
        description,
        example.args,
        program,
        kwargs=example.kwargs,
        call_form=CallForm.of(model, example),
        updates=updates,
        removals=result.removals,
        paddings=paddings,
        limits=size_limits(model, example, dynamic_shapes) if has_limits else (),
    )


def _goal(backend: str, fallback: bool, check: bool) -> Goal:
    if backend == "onnxruntime":
        return Goal(for_tensorrt=False, fallback=fallback, check=check)
    package = require_builder()
    target = Target.of(package.version if package.takes_plugins else "tensorrt:rtx")
    return Goal(target, onnxruntime=False, fallback=fallback, check=check)


def _fits(call: Example, program: Any, profile: Profile) -> bool:
    inputs = zip(program.model.graph.inputs, call.tensors(), strict=True)
    return all(
        ShapeRange(*profile[x.name]).holds(as_real(tensor).shape)
        for x, tensor in inputs
        if x.name in profile
    )


def _on_onnx_runtime(program: Any, example: Example, updates: InputUpdates) -> SessionModule:
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(program.model, Path(folder, MODEL_FILE))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    device = next((tensor.device for tensor in example.tensors()), None)
    return SessionModule(files, device, updates.in_place(program))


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
    model: Any,
    calls: Sequence[Example],
    tolerance: float,
    choices: set[str],
    paddings: Paddings,
) -> str:
    if obstacle := why_not_tensorrt():
        return f"not compared with the model: {obstacle}"
    names = [port.name for port in runner.engine().outputs]
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    details: list[str] = []
    for call in calls:
        with state_kept(model):
            expected = output_arrays(call.run(model))
        found = list(map(to_numpy, as_tuple(runner(*(as_real(x).cuda() for x in call.tensors())))))
        if paddings is not None:
            found = used_rows(found, paddings)
        by_name = dict(zip(names, found, strict=False))
        finding = compare_outputs(by_name, expected, tolerance, choices)
        if finding.status == "failed":
            shapes = ", ".join(str(list(tensor.shape)) for tensor in call.tensors())
            switch = "check_sizes" if details else "check"
            raise Error(
                f"the engine differs from the model: {finding.detail}, with inputs of {shapes}; "
                f"{switch}=False accepts it"
            )
        details.append(finding.detail)
    return details[0]
