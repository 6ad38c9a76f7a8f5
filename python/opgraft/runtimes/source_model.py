"""Runs an ONNX file on the CPU, in order to check it or an engine that was built from it."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnxruntime
from opgraft._core import Error
from opgraft.graph.files import load_model, save_model
from opgraft.graph.nodes import all_nodes
from opgraft.graph.widen import widen
from opgraft.runtimes import ort
from opgraft.runtimes.node_runner import widened


class SourceModel:
    """`model` is the file's contents. Raises `Error` if ONNX Runtime cannot load the file."""

    def __init__(self, model: ir.Model, path: Path) -> None:
        self.model, self._is_wide = model, False
        try:
            self._session = _open(path)
        except Error:
            if not has_bfloat16(model):
                raise
            # ONNX Runtime lacks most kernels for bf16.
            widen(wide := load_model(path))
            with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
                save_model(wide, copy := Path(folder, ort.MODEL_FILE))
                self._session, self._is_wide = _open(copy), True

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._is_wide:
            inputs = {name: widened(array) for name, array in inputs.items()}
        names = [each.name for each in self._session.get_outputs()]
        return dict(zip(names, ort.run(self._session, inputs), strict=True))


def _open(path: Path) -> ort.Session:
    options = ort.quiet_options()
    # Fusions would hide the names of the nodes that fail, and the arena would keep the peak memory.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    return ort.session(path, providers=["CPUExecutionProvider"], options=options)


def has_bfloat16(model: ir.Model) -> bool:
    made = (value for node in all_nodes(model) for value in node.outputs)
    values = (*model.graph.inputs, *model.graph.initializers.values(), *made)
    return any(value.dtype == ir.DataType.BFLOAT16 for value in values)


def is_index_error(error: Error) -> bool:
    """Whether a run failed on an index, for which made-up input values may be to blame."""
    return bool(re.search(r"out of (data )?(bounds|range)|invalid ind", str(error), re.IGNORECASE))
