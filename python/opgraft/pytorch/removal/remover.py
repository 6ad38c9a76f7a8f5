"""Tries the means in order of their cost, until nothing is in the way or none is left."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from opgraft._core import Error
from opgraft.base.mappings import Inexact
from opgraft.base.op import Op
from opgraft.base.text import error_summary
from opgraft.graph.float64_grids import remove_float64_grids
from opgraft.graph.int32_biases import dequantize_biases
from opgraft.graph.nodes import is_custom, label
from opgraft.graph.tensorrt.blockers import find_blockers
from opgraft.graph.tensorrt.bundled_ops import Grafted, graft_blockers
from opgraft.graph.tensorrt.refused import search_vectors_as_matrices
from opgraft.graph.tensorrt.target import Target
from opgraft.graph.unique_types import widen_unique
from opgraft.pytorch.calling import Example
from opgraft.pytorch.export_checks import Export, restore_lost_constants
from opgraft.pytorch.graft import graft_where_needed
from opgraft.pytorch.padding.twin import is_filtering_detector, padded_twin, varying_lines
from opgraft.pytorch.removal import calls, comparison, fallback
from opgraft.pytorch.removal.legacy import export_by_tracing
from opgraft.pytorch.removal.report import ExportError, Obstacle, Removal, listed
from opgraft.pytorch.removal.translation import Functions, Translation

_MAX_BUILDS = 6  # Only what shows when the export runs can need more than one.
# With these settings, each value in the ONNX graph has the name of its call.
_OWN_NAMES = {"optimize": False, "input_names": None, "output_names": None}


@dataclasses.dataclass(frozen=True)
class Goal:
    """Where the export must run, and what that may cost."""

    tensorrt: Target | None = None
    """The TensorRT that must take it, if one must."""
    onnxruntime: bool = True
    for_tensorrt: bool = True
    """Whether to avoid the nodes that every TensorRT lacks, even if none is named."""
    fallback: bool = False
    check: bool = True
    fixed_size: bool = False
    """Whether no size may depend on data, so that the outputs can stay padded."""

    @property
    def takes_ops(self) -> bool:
        return not (self.tensorrt and self.tensorrt.is_rtx)

    def explain(self, obstacles: Sequence[Obstacle]) -> str:
        if not self.takes_ops:
            return f"{listed(obstacles)}; {self.tensorrt} takes no plugins, and so no fallback"
        hint = "" if self.fallback else "; fallback=True makes an op of such a call"
        return listed(obstacles) + hint


class _WithOps(NamedTuple):
    model: torch.nn.Module
    translation: Translation
    removals: list[Removal]


@dataclasses.dataclass
class Remover:
    model: Any
    example: Example
    dynamic_shapes: Any
    settings: Mapping[str, Any]
    """For `torch.onnx.export`."""
    goal: Goal

    def export(self) -> Export:
        try:
            translation, removals = self.without_fallbacks()
        except torch.onnx.OnnxExporterError as error:
            return self.after_failed_capture(error)
        assumptions = translation.assumptions
        if self.goal.fallback and self.goal.takes_ops:
            translation, more = self._with_fallbacks(translation)
            removals += more
            assumptions += translation.assumptions if more else []

        obstacles = translation.obstacles
        if any(each.is_fatal for each in obstacles):
            raise ExportError(f"the model does not export: {self.goal.explain(obstacles)}")
        removals = list(dict.fromkeys(translation.removals + removals))
        return Export(
            translation.program, self.example, self.dynamic_shapes, assumptions, removals, obstacles
        )

    def without_fallbacks(self) -> tuple[Translation, list[Removal]]:
        """Applies the rewrites and the bundled ops. The list has the latter. It builds nothing."""
        try:
            plain = self._translate(self.model)
        except torch.onnx.OnnxExporterError as error:
            # An op may replace the function that stops the capture, as it does `batched_nms`.
            if _is_worth_tracing(self.model, error) and (found := self._with_bundled_ops()):
                return self._with_padding(found.model, found.translation), found.removals
            raise
        found = self._with_bundled_ops() if any(_cost(plain)) else None
        if found and _cost(found.translation) < _cost(plain):
            return self._with_padding(found.model, found.translation), found.removals
        return self._with_padding(self.model, plain), []

    def after_failed_capture(self, error: Exception) -> Export:
        if isinstance(error, Error):
            raise error
        if self.goal.fixed_size or not _is_worth_tracing(self.model, error):
            # The exporter's own message is a page of advice, with the cause at its end.
            cause = error.__cause__ or error
            raise ExportError(f"the model does not export: {error_summary(cause)}") from cause
        return self._by_legacy_exporter(error)

    def _translate(
        self, model: Any, functions: Functions | None = None, **more: Any
    ) -> Translation:
        translation = Translation(self.goal.for_tensorrt, functions)
        translation.run(model, self.example, self.dynamic_shapes, {**self.settings, **more})
        if translation.program is not None:
            restore_lost_constants(translation.program.model)
            reported = {(each.source, each.where) for each in translation.removals}
            for node, into in self._rewrite_nodes(translation.program.model):
                _, source, where, *_ = translation.obstacle_at(node, "")
                if (source, where) not in reported:  # An FFT's rewrite has a grid of its own.
                    translation.removals.append(Removal(source, where, "rewrite", f"as {into}"))
            for each in self._graft_nodes(translation.program.model):
                _, source, where, *_ = translation.obstacle_at(each.node, "")
                translation.removals.append(Removal(source, where, "bundled op", each.detail))
            translation.obstacles += self._refused_by_tensorrt(translation)
        return translation

    def _graft_nodes(self, model: ir.Model) -> list[Grafted]:
        return graft_blockers(model, self.goal.tensorrt) if self.goal.tensorrt else []

    def _refused_by_tensorrt(self, translation: Translation) -> list[Obstacle]:
        target = self.goal.tensorrt
        blockers = find_blockers(translation.program.model, target) if target else []
        return [
            translation.obstacle_at(
                x.node, f"{target} does not take its node {x.node.op_type} ({x.cause})"
            )._replace(is_fatal=False)
            for x in blockers
            if not is_custom(x.node)  # An op's node has no function body yet.
        ]

    def _rewrite_nodes(self, model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
        def must_narrow() -> bool:
            return not (self.goal.onnxruntime and comparison.runs(model, self.example))

        for node, into in remove_float64_grids(model, must_narrow):
            yield node, f"{into}, since it ends a grid in float64"
        for node in dequantize_biases(model) if self.goal.for_tensorrt else ():
            yield node, "a constant of floats, since it dequantises int32"
        for node in () if self.goal.tensorrt else widen_unique(model):
            yield node, "a Unique of a wider type, since ONNX Runtime lacks it for this one"
        for node in search_vectors_as_matrices(model) if self.goal.for_tensorrt else ():
            yield node, "a search of a matrix with one row, since TensorRT searches no vector"

    def _with_bundled_ops(self) -> _WithOps | None:
        if not isinstance(self.model, torch.nn.Module) or hasattr(self.model, "graft_report"):
            return None
        if (expected := comparison.expected_results(self.model, self.example)) is None:
            return None  # Grafting runs the model.
        target = "tensorrt" if self.goal.tensorrt else "onnxruntime"
        grafted = graft_where_needed(self.model, self.example[:2], target)
        decisions = [each for each in vars(grafted)["graft_report"] if each.grafted]
        if not decisions:
            return None
        # Only graft=True may pad a result to a fixed size.
        found = comparison.expected_results(grafted, self.example) or []
        if [x.shape for x in found] != [x.shape for x in expected]:
            return None
        try:
            translation = self._translate(grafted)
        except torch.onnx.OnnxExporterError:
            return None
        removals = [
            Removal(x.source, x.where, "bundled op", f"as {x.op}, since {x.why}") for x in decisions
        ]
        return _WithOps(grafted, translation, removals)

    def _with_padding(self, model: Any, plain: Translation) -> Translation:
        """TensorRT waits for the GPU at each size that depends on data, or cannot build at all."""
        is_asked, is_possible = self.goal.fixed_size, self.goal.for_tensorrt and self.goal.takes_ops
        if plain.program is None or not (
            is_asked or (is_possible and is_filtering_detector(model, plain.program.model))
        ):
            return plain
        program = plain.program.exported_program
        if not (lines := varying_lines(program)):
            return plain
        try:
            twin = padded_twin(model, program, packs=is_asked)
            self.example.run(twin)  # A refusal is found sooner here than in the exporter.
            padded = self._translate(twin)
        except (Inexact, torch.onnx.OnnxExporterError) as error:
            reason = error_summary(
                error if isinstance(error, Inexact) else error.__cause__ or error
            )
            if is_asked:
                raise ExportError(f"the model has no form of a fixed size: {reason}") from error
            logging.getLogger("opgraft").warning("opgraft: sizes still depend on data: %s", reason)
            return plain
        padded.assumptions += plain.assumptions
        padded.removals += plain.removals + [
            Removal("a size that depends on data", x, "rewrite", "as a mask on a fixed size")
            for x in lines
        ]
        return padded

    def _with_fallbacks(self, translation: Translation) -> tuple[Translation, list[Removal]]:
        """Each round builds one library with all the ops so far, so the file needs only one."""
        program = translation.captured
        wanted: dict[str, Obstacle] = {}
        made: dict[str, tuple[Op, Callable[..., Any]]] = {}
        failures: dict[str, str] = {}
        is_functional = False
        for _ in range(_MAX_BUILDS):
            self._note_faults(translation, program, made)
            origins = calls.calls_of(program)
            new = {x.call: x for x in translation.obstacles if x.call and x.call not in wanted}
            if not new:
                break
            if not is_functional and any(
                fallback.needs_functional_graph(x, origins[x]) for x in new
            ):
                calls.forget_pending_sizes(program)
                program, is_functional, wanted, made = program.run_decompositions({}), True, {}, {}
                translation = self._translate(program)
                continue
            wanted |= new
            made, failures = fallback.make_ops({tag: origins[tag] for tag in wanted})
            if made.keys().isdisjoint(new):
                break
            translation = self._translate(program, {tag: x for tag, (_, x) in made.items()})
        else:
            self._note_faults(translation, program, made)
        translation.obstacles = [
            x.noting(f"it cannot be an op: {failures[x.call]}") if x.call in failures else x
            for x in translation.obstacles
        ]
        return translation, [
            Removal(x.source, x.where, "fallback", f"as {op.name}, since {x.why}", op.library_path)
            for x, op in ((wanted[tag], op) for tag, (op, _) in made.items())
        ]

    def _note_faults(self, translation: Translation, program: Any, made: Mapping[str, Any]) -> None:
        """Adds the obstacles that show only when the export runs on the example."""
        if not self.goal.check or any(each.is_fatal for each in translation.obstacles):
            return
        if (expected := comparison.expected_results(self.model, self.example)) is None:
            return
        is_random = any(map(calls.draws_random_numbers, calls.calls_of(program).values()))
        try:
            strict, loose = comparison.compare(
                translation.program.model, self.example, expected, has_random_calls=is_random
            )
        except Error as error:
            if self.goal.onnxruntime:
                refusal = comparison.refused_by_runtime(translation, self.example, error)
                translation.obstacles.append(refusal)
            return
        if strict.status == "passed" or (loose.status == "passed" and self.goal.tensorrt):
            return
        functions = {tag: function for tag, (_, function) in made.items()}
        wrong: list[Obstacle] = []
        with contextlib.suppress(Error):  # ONNX Runtime may need the optimiser's work.
            unoptimised = self._translate(program, functions, **_OWN_NAMES)
            wrong += comparison.wrong_calls(unoptimised, self.example)
        if not wrong and loose.status == "failed":
            why = f"its export differs on the example ({loose.detail}); check=False accepts it"
            wrong = [Obstacle(None, "the model", "", why)]
        translation.obstacles += wrong

    def _by_legacy_exporter(self, refusal: Exception) -> Export:
        cause = f"torch.export fails ({error_summary(refusal.__cause__ or refusal)})"
        try:
            program, frozen = export_by_tracing(
                self.model, self.example, self.dynamic_shapes, self.settings
            )
        except Exception as error:  # It runs the user's code, and has no error class of its own.
            if type(error) is type(refusal):  # Not even the inputs and outputs can be captured.
                raise ExportError(cause) from refusal.__cause__
            raise ExportError(
                f"{cause}, and so does the legacy exporter ({error_summary(error)})"
            ) from refusal.__cause__
        # Before the comparison, since ONNX Runtime may not load the graph without them.
        rewrites = [
            Removal(node.op_type, label(node), "rewrite", f"as {into}")
            for node, into in self._rewrite_nodes(program.model)
        ]
        rewrites += [
            Removal(x.node.op_type, x.label, "bundled op", x.detail)
            for x in self._graft_nodes(program.model)
        ]
        froze = f"it keeps the example's branch or number at {', '.join(frozen)}" if frozen else ""
        if self.goal.check and (
            difference := self._difference_of_trace(program.model, bool(frozen))
        ):
            reason = "; ".join(filter(None, [difference, froze, "check=False accepts it"]))
            raise ExportError(
                f"{cause}, and the legacy exporter's file is wrong: {reason}"
            ) from refusal.__cause__
        detail = "; ".join(filter(None, [f"since {cause}", froze]))
        removals = [Removal("the model", "", "legacy exporter", detail), *rewrites]
        return Export(program, self.example, self.dynamic_shapes, [], removals)

    def _difference_of_trace(self, traced: ir.Model, is_frozen: bool) -> str | None:
        """A trace holds one branch, so it is also compared on values that may take another.

        Another branch can look like a near-tie in a selection, so a frozen trace may have none.
        """
        for name, change in _VARIATIONS.items():
            call = self.example.with_tensors(list(map(change, self.example.tensors())))
            if (expected := comparison.expected_results(self.model, call)) is None:
                continue
            try:
                _, finding = comparison.compare(traced, call, expected, not is_frozen)
            except Error as error:
                if name != "the example":
                    return f"on {name}, PyTorch runs and it does not: {error_summary(error)}"
                return None  # The checks of every export say that it was not compared.
            if finding.status == "failed" or (is_frozen and finding.status != "passed"):
                return f"on {name}, {finding.detail}"
        return None


_VARIATIONS = {
    "the example": lambda x: x,
    "the negated example": lambda x: -x if x.is_floating_point() else x,
    "the example times 4": lambda x: x * 4 if x.is_floating_point() else x,
    "the example divided by 4": lambda x: x / 4 if x.is_floating_point() else x,
    "the example reversed": lambda x: x.flip(list(range(x.dim()))) if x.is_floating_point() else x,
    "the example with zeros for integers": lambda x: (
        x if x.is_floating_point() else torch.zeros_like(x)
    ),
}


def _cost(translation: Translation) -> tuple[int, int]:
    """An op is better in place of a call than of its nodes, of which there may be several."""
    return len(translation.obstacles), sum(x.means == "bundled op" for x in translation.removals)


def _is_worth_tracing(model: Any, error: Exception) -> bool:
    """It is if the capture has failed, unless `dynamic_shapes` is at fault."""
    cause = error.__cause__
    is_about_sizes = isinstance(cause, torch._dynamo.exc.UserError) and cause.error_type.name in (
        "CONSTRAINT_VIOLATION",
        "INVALID_INPUT",
    )
    is_capture = type(error).__name__ == "TorchExportError"
    return isinstance(model, torch.nn.Module) and is_capture and not is_about_sizes
