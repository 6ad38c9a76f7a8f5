"""Verifies a PyTorch model: compares its export with its own results, or with its original's."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from opgraft._core import Error
from opgraft.graph.files import save_model
from opgraft.pytorch.calling import Example
from opgraft.pytorch.carried_state import carried_state
from opgraft.pytorch.export import export_example
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.outputs import output_arrays
from opgraft.pytorch.removal.remover import Goal
from opgraft.tools.verifier.model import verify_model
from opgraft.tools.verifier.report import Report
from opgraft.tools.verifier.row import Row


def verify_module(
    model: torch.nn.Module,
    args: Any,
    *,
    original: torch.nn.Module | None = None,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    check_sizes: bool = True,
) -> Report:
    """With `dynamic_shapes`, it also compares at other sizes, unless `check_sizes` is false."""
    example, baseline = Example.of(model, args, kwargs), model if original is None else original
    with state_kept(baseline):
        expected = output_arrays(example.run(baseline))
    result = export_example(model, example, dynamic_shapes, warn=False, goal=Goal())
    exported = result.program.model
    if len(expected) != (count := len(exported.graph.outputs)):
        raise Error(f"the original returns {len(expected)} tensors, but the model {count}")
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(exported, path := Path(folder, "model.onnx"))
        inputs = output_arrays(example.tensors())
        report = verify_model(path, inputs, tolerance=tolerance, expected=expected)
    title = report.title.replace(f"{path} against", f"{type(model).__name__} against PyTorch and")
    findings = result.check(baseline, sizes=check_sizes, tolerance=tolerance).findings
    rows = [Row(each.subject, "other size", each.status, detail=each.detail) for each in findings]
    if state := carried_state(model, example, result.program):
        rows.append(Row("later calls", "state", "failed", detail=state))
    return dataclasses.replace(report, title=title, checks=[*report.checks, *rows])
