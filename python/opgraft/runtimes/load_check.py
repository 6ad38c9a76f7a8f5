"""Tries whether a file that is about to be written loads in ONNX Runtime."""

from pathlib import Path

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

import onnxruntime
from opgraft._core import Error
from opgraft.base.op import loaded_ops
from opgraft.graph.nodes import all_nodes, is_custom, name_of
from opgraft.runtimes import ort


def is_for_the_cpu(model: ir.Model) -> bool:
    """False if a node needs a GPU, or a library that is not loaded."""
    known = {op.name for op in loaded_ops() if "cpu" in op.schema.devices}
    return all(
        name_of(node) in known or node.op_identifier() in model.functions
        for node in all_nodes(model)
        if is_custom(node) and node.domain != "com.microsoft"
    )


def load_problem(path: Path) -> str | None:
    """Returns why ONNX Runtime refuses the file, or None."""
    # With these settings, external weights are mapped but never read.
    options = ort.quiet_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.intra_op_num_threads = 1
    try:
        ort.session(path, providers=["CPUExecutionProvider"], options=options)
    except (Error, RuntimeError, ValueError) as error:
        # A type without a CPU kernel, such as bfloat16, is no fault of the file.
        return None if isinstance(error.__cause__, ort_state.NotImplemented) else str(error)
    return None
