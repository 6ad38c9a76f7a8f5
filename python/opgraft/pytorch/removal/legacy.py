"""Exports with TorchScript's tracer, for a model that `torch.export` cannot capture."""

import contextlib
import functools
import os
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.graph.files import load_model
from opgraft.graph.origins import model_line
from opgraft.pytorch import interception
from opgraft.pytorch.arguments import cloned, tensors_in
from opgraft.pytorch.calling import Example
from opgraft.pytorch.model_state import state_kept
from opgraft.pytorch.removal.translation import run_exporter
from opgraft.runtimes.ort import MODEL_FILE

_NEWEST_OPSET = 20  # That the legacy exporter writes.
_FROZEN = "Converting a tensor to"  # How the tracer's warning about a frozen value begins.
_OF_WARNINGS = ("warnings", "_py_warnings")  # The modules between a warning and its handler.


def export_by_tracing(
    model: torch.nn.Module, example: Example, dynamic_shapes: Any, settings: Mapping[str, Any]
) -> tuple[Any, list[str]]:
    """Returns an `ONNXProgram`, and the lines at which the tracer froze a value or a size.

    The program's `exported_program` has the model's inputs and outputs, but none of its calls.
    """
    program, _ = run_exporter(_outline(model, example), example, dynamic_shapes, settings)
    ports = program.model.graph
    for index, output in list(enumerate(ports.outputs))[len(settings.get("output_names") or ()) :]:
        output.name = f"output_{index}"  # It has the name of the outline's zeros.
    dynamic_axes = {
        x.name: {axis: str(dim) for axis, dim in enumerate(x.shape) if not isinstance(dim, int)}
        for x in ports.inputs
    }
    frozen: list[str] = []
    with (
        tempfile.TemporaryDirectory(prefix="opgraft-") as folder,
        warnings.catch_warnings(),
        state_kept(model),
        without_graph_dumps(),
    ):
        warnings.simplefilter("always")
        warnings.showwarning = functools.partial(_note_frozen, frozen)
        torch.onnx.export(
            _Flattened(model, example),
            tuple(cloned(example.tensors())),
            path := str(Path(folder, MODEL_FILE)),
            dynamo=False,
            opset_version=min(settings["opset_version"], _NEWEST_OPSET),
            training=torch.onnx.TrainingMode.PRESERVE,
            dynamic_axes=dynamic_axes,
            input_names=_names(ports.inputs),
            output_names=_names(ports.outputs),
        )
        traced = ir.external_data.load_to_model(load_model(path))
    if len(traced.graph.outputs) != len(ports.outputs):
        raise Error(f"it gives {len(traced.graph.outputs)} outputs for {len(ports.outputs)}")
    _restore_inputs(traced.graph, ports)
    program.model = traced
    return program, list(dict.fromkeys(frozen))


def without_graph_dumps() -> contextlib.AbstractContextManager[None]:
    """The legacy exporter always turns on its log, to which a failure writes whole graphs."""
    switch = interception.Place(torch._C, "_jit_set_onnx_log_enabled", None)
    return interception.intercepted([switch], lambda call: call.original(False))


def _names(values: Any) -> list[str]:
    return [value.name for value in values]


def _outline(model: torch.nn.Module, example: Example) -> torch.nn.Module:
    """Returns a module that takes the model's arguments, and returns zeros in its structure."""
    with torch.inference_mode(False), state_kept(model):  # Its tensors count no writes.
        args, kwargs = cloned((example.args, example.kwargs))
        result = model(*args, **kwargs)
    after = tensors_in((args, kwargs))
    written = [index for index, tensor in enumerate(after) if tensor._version]

    @functools.wraps(model.forward)
    def forward(*own_args: Any, **own_kwargs: Any) -> Any:
        for index in written:
            tensors_in((own_args, own_kwargs))[index].zero_()
        return pytree.tree_map_only(torch.Tensor, lambda x: torch.zeros((), dtype=x.dtype), result)

    outline = torch.nn.Module().eval()
    outline.forward = forward
    return outline


class _Flattened(torch.nn.Module):
    """The model as a function from tensors to tensors, which is all that the tracer takes."""

    def __init__(self, model: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.model, self._example, self.training = model, example, model.training

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensors_in(self._example.with_tensors(tensors).run(self.model)))


def _restore_inputs(graph: ir.Graph, ports: ir.Graph) -> None:
    """The legacy exporter drops an input that nothing reads."""
    kept = {value.name: value for value in graph.inputs}
    inputs = [
        kept.get(x.name) or ir.Value(name=x.name, type=x.type, shape=x.shape) for x in ports.inputs
    ]
    graph.inputs.clear()
    graph.inputs.extend(inputs)


def _note_frozen(lines: list[str], message: Warning | str, category: type, *_: Any) -> None:
    """The warning's own line is opgraft's if the model is grafted."""
    if category is torch.jit.TracerWarning and str(message).startswith(_FROZEN):
        frames = [x for x in traceback.extract_stack() if Path(x.filename).stem not in _OF_WARNINGS]
        line = model_line("".join(traceback.format_list(frames)))
        lines.append(f"{os.path.basename(line.file)}:{line.line}" if line else "an unknown line")
