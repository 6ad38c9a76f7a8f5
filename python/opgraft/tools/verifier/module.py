"""Verifies a PyTorch model: compares its export with its own results, or with its original's."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import torch

from opgraft._core import Error
from opgraft.graph.files import save_model
from opgraft.pytorch.arguments import as_tuple, cloned, tensors_in
from opgraft.pytorch.arrays import to_numpy
from opgraft.pytorch.export import export_program
from opgraft.tools.verifier.model import verify_model
from opgraft.tools.verifier.report import Report


def verify_module(
    model: torch.nn.Module,
    args: Any,
    *,
    original: torch.nn.Module | None = None,
    tolerance: float | None = None,
    dynamic_shapes: Any = None,
) -> Report:
    args = as_tuple(args)
    with torch.no_grad():
        copies = cloned(args)
        expected = list(
            map(to_numpy, tensors_in((model if original is None else original)(*copies)))
        )
    exported = export_program(model, args, dynamic_shapes, warn=False).model
    if len(expected) != (count := len(exported.graph.outputs)):
        raise Error(f"the original returns {len(expected)} tensors, but the model {count}")
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        save_model(exported, path := Path(folder, "model.onnx"))
        inputs = list(map(to_numpy, tensors_in(args)))
        report = verify_model(path, inputs, tolerance=tolerance, expected=expected)
    title = report.title.replace(f"{path} against", f"{type(model).__name__} against PyTorch and")
    return dataclasses.replace(report, title=title)
