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
from opgraft.pytorch.size_space import SizeSpace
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
    ) -> SizeReport:
        """Compares the export with `model` at other sizes, if it has dynamic ones.

        With `must_load`, it raises if the export is no valid ONNX file.
        """
        space, report = None, SizeReport()
        if sizes and isinstance(model, torch.nn.Module):
            if self.caveats:
                rehearse(model, self.example, self.caveats)
            space = SizeSpace(self.program, model, self.example, self.dynamic_shapes, profile or {})
        elif sizes and self.program.exported_program.range_constraints:
            report = not_compared("an ExportedProgram does not hold the model's code")
        if not must_load and not (space and space.variables):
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
            if not (space and space.variables):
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
