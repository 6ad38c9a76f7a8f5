"""The checks that `export`, `compile` and `verify` make of what the exporter has produced."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch

from opgraft._core import Error
from opgraft.base.text import error_summary
from opgraft.graph.files import save_model
from opgraft.graph.nodes import all_nodes, is_custom, label
from opgraft.pytorch.assumptions import Assumption
from opgraft.pytorch.calling import Example
from opgraft.pytorch.caveats import rehearse
from opgraft.pytorch.outputs import unused_name
from opgraft.pytorch.removal.report import Obstacle, Removal
from opgraft.pytorch.size_check import SizeCheck, SizeReport, not_compared
from opgraft.pytorch.size_space import SizeSpace, declared_axes, is_auto
from opgraft.runtimes.ort import MODEL_FILE
from opgraft.runtimes.source_model import SourceModel, has_bfloat16
from opgraft.runtimes.trt.profile import Profile


@dataclasses.dataclass
class Export:
    program: Any
    """The `torch.onnx.ONNXProgram`."""
    example: Example
    dynamic_shapes: Any
    assumptions: list[Assumption]
    removals: Sequence[Removal] = ()
    obstacles: Sequence[Obstacle] = ()
    """What TensorRT will still refuse."""
    caveats: Sequence[str] = ()
    """How the model's modules ran differently while they were exported."""

    def check(
        self,
        model: Any,
        *,
        sizes: bool = True,
        must_load: bool = False,
        profile: Profile | None = None,
        tolerance: float | None = None,
        on_example: bool = False,
    ) -> SizeReport:
        """Compares the export with `model` at other sizes, if it has dynamic ones.

        With `on_example`, one without dynamic sizes is still compared on its example.
        With `must_load`, it raises if the export is no valid ONNX file.
        """
        space, report = None, SizeReport()
        if sizes and isinstance(model, torch.nn.Module):
            if self.caveats:
                rehearse(model, self.example, self.caveats)
            space = SizeSpace(self.program, model, self.example, self.dynamic_shapes, profile or {})
            if not (space.variables or on_example):
                space = None  # There is nothing to compare.
        elif sizes and self.program.exported_program.range_constraints:
            report = not_compared("an ExportedProgram does not hold the model's code")
        if space is None and not must_load:
            return report
        with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
            save_model(self.program.model, path := Path(folder, MODEL_FILE))
            try:
                source = SourceModel(self.program.model, path)
            except Error as error:
                if must_load:
                    _require_valid(self.program.model, path, error)
                return not_compared(
                    f"ONNX Runtime cannot load it: {error_summary(error)}", "any size"
                )
            if space is None:
                return report
            return SizeCheck(model, self.example, source, space, self.assumptions, tolerance).run()


def _require_valid(model: ir.Model, path: Path, refusal: Error) -> None:
    """A file that only ONNX Runtime refuses, for want of a kernel, may still suit TensorRT."""
    # TensorRT also takes bf16 where the opset has none, and custom nodes without a domain.
    if has_bfloat16(model) or any(is_custom(x) and not x.domain for x in all_nodes(model)):
        return
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        raise Error(
            f"the exporter's graph does not load: {error_summary(refusal)}; check=False writes it"
        ) from refusal


def correct_inputs(export: Export, model: Any) -> None:
    """Removes the graph's inputs that are constants, and makes its frozen axes static.

    The exporter leaves an input without a type for a constant such as an enum. It also leaves an
    axis of `Dim.AUTO` dynamic when the graph holds for the example's extent alone.
    """
    graph, ranges = export.program.model.graph, export.program.exported_program.range_constraints
    for value in [x for x in graph.inputs if x.type is None and not x.uses()]:
        graph.inputs.remove(value)
    if not isinstance(model, torch.nn.Module):
        return
    fixed = {str(symbol): int(x.lower) for symbol, x in ranges.items() if x.is_singleton()}
    declared = declared_axes(model, export.example, export.dynamic_shapes)
    for value, dims in zip(graph.inputs, declared, strict=False):
        value.shape = ir.Shape(
            fixed.get(str(extent), extent) if is_auto(dims.get(axis)) else extent
            for axis, extent in enumerate(value.shape)
        )


def restore_lost_constants(model: ir.Model) -> None:
    """Repairs nodes whose constants the exporter's optimiser has dropped from the graph.

    It names a new constant after its node's input, so those of two Clips of one tensor collide.
    """
    taken = {
        value.name for node in all_nodes(model) for value in (*node.inputs, *node.outputs) if value
    }
    taken.update(name for graph in model.graphs() for name in graph.initializers)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for value in node.inputs:
            if (
                value is None
                or value.producer()
                or value.is_graph_input()
                or value.is_initializer()
            ):
                continue
            if value.const_value is None:
                raise Error(
                    f"the exporter made {label(node)} read {value.name!r}, which is missing"
                )
            value.name = unused_name(value.name or "constant", taken)
            taken.add(value.name)
            model.graph.register_initializer(value)
