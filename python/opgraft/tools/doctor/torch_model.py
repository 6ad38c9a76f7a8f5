"""Diagnoses a PyTorch model, by an export that goes on past every obstacle."""

import dataclasses
import re
import traceback
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from opgraft._core import Error
from opgraft.base.op import find
from opgraft.base.text import error_summary
from opgraft.graph.nodes import all_nodes, is_custom, name_of, node_name
from opgraft.graph.origins import SourceLine, model_line
from opgraft.graph.tensorrt.blockers import survey
from opgraft.graph.tensorrt.support.alternatives import GIVE_A_BODY, OWN_OP
from opgraft.graph.tensorrt.support.limits import MAX_RANK
from opgraft.graph.tensorrt.target import Target
from opgraft.pytorch.arguments import tensors_in
from opgraft.pytorch.calling import Example
from opgraft.pytorch.export import OPSET
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.removal import calls
from opgraft.pytorch.removal.fallback import Fallback
from opgraft.pytorch.removal.remover import Goal, Remover
from opgraft.pytorch.removal.report import ExportError, Obstacle, Removal
from opgraft.pytorch.removal.translation import MISSING_DOMAIN, Translation
from opgraft.tools.doctor.onnx_model import parser_problems, problem_of
from opgraft.tools.doctor.report import Problem, Report

_FALLBACK = "fallback=True makes the call an op that runs PyTorch's kernel"
_PLUGIN_TYPES_OF_8 = {torch.float32, torch.float16, torch.int8, torch.int32, torch.int64}
_PLUGIN_TYPES = {*_PLUGIN_TYPES_OF_8, torch.bfloat16, torch.bool}


def diagnose_torch(
    model: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: Target,
    ask: bool,
) -> Report:
    example = Example.of(model, args, kwargs)
    # The exporter would read a tensor that is given twice from one input only.
    example = example.with_tensors([x.detach().clone() for x in example.tensors()])
    settings = {"opset_version": OPSET, "verbose": False, "dynamo": True}
    remover = Remover(model, example, dynamic_shapes, settings, Goal(target, onnxruntime=False))
    try:
        translation, removals = remover.without_fallbacks()
    except torch.onnx.OnnxExporterError as error:
        return _after_failed_capture(remover, error, target, ask)

    origins = _Origins(translation, target)
    problems = [origins.unexportable(each) for each in translation.obstacles if each.is_fatal]
    problems += map(origins.removed, dict.fromkeys([*translation.removals, *removals]))
    if translation.program is None:
        note = "The exporter stopped, so its nodes were not checked, and more may be in the way"
        return Report(str(target), problems, [note])
    found, notes = _of_nodes(translation.program.model, target, ask)
    return Report(str(target), problems + [origins.traced_back(*each) for each in found], notes)


def _of_nodes(
    model: ir.Model, target: Target, ask: bool
) -> tuple[list[tuple[ir.Node | None, Problem]], list[str]]:
    found: list[tuple[ir.Node | None, Problem]] = []
    unchecked = set()
    for each in survey(model, target):
        op = find(name_of(each.node)) if is_custom(each.node) else None
        if each.fix == GIVE_A_BODY and op is not None and op.reference is not None:
            unchecked.add(str(op.name))  # An export would make its body from the reference.
        elif each.node.domain != MISSING_DOMAIN:
            problem = problem_of(each)
            if each.is_removed_by_prepare:
                fix = "`compile` and `export(target=...)` rewrite it"
                problem = dataclasses.replace(problem, fix=fix, blocks=False)
            found.append((each.node, problem))
    refused, note = parser_problems(model, target, ask)
    nodes = {node_name(node): node for node in all_nodes(model)}
    found += [(nodes.get(each.node), each) for each in refused]
    return found, [
        note,
        *(f"The reference of {name} was not checked" for name in sorted(unchecked)),
    ]


def _after_failed_capture(remover: Remover, error: Exception, target: Target, ask: bool) -> Report:
    if isinstance(remover.model, torch.nn.Module):
        try:
            with state_kept(remover.model):
                remover.example.run(remover.model)
        except Exception as own:  # The model is the user's code.
            raise Error(f"the model does not run on these args: {error_summary(own)}") from own
    cause = error.__cause__ or error
    line = model_line("".join(traceback.format_tb(cause.__traceback__)))
    fix = "use torch.where or torch.cond for a branch on data, and check dynamic_shapes"
    if "pytree" in str(cause):  # Its stack has none of the model's lines.
        line, fix = None, "take and return only tensors, in tuples, lists and dicts"
    capture = Problem(
        "unexportable", "torch.export", "", line, error_summary(cause), fix, "edit", True
    )

    # A trace that differs from the model still shows what else is in the way.
    unchecked = dataclasses.replace(remover, goal=dataclasses.replace(remover.goal, check=False))
    for attempt in (remover, unchecked):
        try:
            result = attempt.after_failed_capture(error)
        except ExportError as second:
            capture = dataclasses.replace(capture, cause=str(second))
            continue
        tracing, *rewrites = result.removals
        if attempt is remover:
            fix = f"`export` and `compile` use the legacy exporter{_frozen_in(tracing)}"
            capture = dataclasses.replace(capture, fix=fix, remedy="legacy exporter", blocks=False)
        found, notes = _of_nodes(result.program.model, target, ask)
        problems = [capture, *(_removed(x, None) for x in rewrites), *(x for _, x in found)]
        return Report(str(target), problems, notes)
    return Report(str(target), [capture], ["The model was not captured, so more may be in the way"])


def _frozen_in(tracing: Removal) -> str:
    """Returns the part of the removal's text that names the branches that the trace keeps."""
    match = re.search(r"; it keeps .*", tracing.detail)
    return match[0] if match else ""


def _removed(removal: Removal, line: SourceLine | None) -> Problem:
    into, _, why = removal.detail.partition(", since ")
    cause = why or "as it is, it does not export or TensorRT refuses it"
    fix = f"`export` and `compile` write it {into}"
    return Problem("replaced", removal.source, "", line, cause, fix, removal.means, False)


class _Origins:
    """Leads from what an export has found back to the model's calls and lines."""

    def __init__(self, translation: Translation, target: Target) -> None:
        self._translation, self._target = translation, target
        self._calls = {} if translation.captured is None else calls.calls_of(translation.captured)
        self._lines = {
            calls.line_of(call): model_line(call.meta.get("stack_trace") or "")
            for call in self._calls.values()
        }

    def removed(self, removal: Removal) -> Problem:
        return _removed(removal, self._line(removal.where))

    def unexportable(self, obstacle: Obstacle) -> Problem:
        fix, line = "write it with other operators", self._line(obstacle.where)
        problem = Problem(
            "unexportable", obstacle.source, "", line, obstacle.why, fix, "edit", True
        )
        return self._with_fallback(problem, obstacle)

    def traced_back(self, node: ir.Node | None, problem: Problem) -> Problem:
        origin = None if node is None else self._translation.obstacle_at(node, "")
        if origin is None or origin.call is None:
            return problem
        problem = dataclasses.replace(
            problem,
            op=f"{origin.source} ({problem.op})",
            source=problem.source or self._line(origin.where),
        )
        return self._with_fallback(problem, origin) if problem.blocks else problem

    def _with_fallback(self, problem: Problem, origin: Obstacle) -> Problem:
        call = self._calls.get(origin.call or "")
        if call is None or not self._can_be_plugin(call):
            return problem
        fix = _FALLBACK if problem.fix == OWN_OP else f"{_FALLBACK}; or {problem.fix}"
        return dataclasses.replace(problem, fix=fix, remedy="fallback")

    def _can_be_plugin(self, call: torch.fx.Node) -> bool:
        try:
            Fallback(call)
        except Error:
            return False
        types = _PLUGIN_TYPES_OF_8 if self._target.version.major == 8 else _PLUGIN_TYPES
        tensors = tensors_in((calls.traced_arguments(call), call.meta.get("val")))
        return not self._target.is_rtx and all(
            x.dtype.to_real() in types and x.dim() <= MAX_RANK for x in tensors
        )

    def _line(self, where: str) -> SourceLine | None:
        """`where` has the name of a file without its folder, and a line."""
        match = re.fullmatch(r"(.+):(\d+)", where)
        return self._lines.get(where) or (SourceLine(match[1], int(match[2])) if match else None)
