"""Handles files whose inputs were made dynamic by hand, after their shapes had been inferred."""

import itertools

import onnx_ir as ir

from opgraft.graph.inference import Inference
from opgraft.graph.nodes import all_nodes

_INSPECTED_NODES = 64


def forget_stale_shapes(model: ir.Model) -> None:
    """Makes the extents inside such a model unknown, or a pass would freeze the old sizes."""
    if not _is_declared_for_one_size(model):
        return
    for node in all_nodes(model):
        for value in node.outputs:
            is_kept = node.op_type == "Constant" or value in model.graph.outputs
            if value.shape is not None and not is_kept:
                value.shape = ir.Shape([None if isinstance(x, int) else x for x in value.shape])


def _is_declared_for_one_size(model: ir.Model) -> bool:
    """Whether one of the first nodes declares a number for an extent that follows a dynamic one."""
    inference = Inference(model, only_proven=True)
    inputs = (x for x in model.graph.inputs if not x.is_initializer())
    dynamic = {dim for x in inputs for dim in inference[x].dims or () if not isinstance(dim, int)}
    results = (x for node in model.graph for x in node.outputs if not x.is_graph_output())
    if not dynamic or all(x.shape is None for x in results):
        return False
    for node in itertools.islice(inference.walk(model.graph), _INSPECTED_NODES):
        for value in node.outputs:
            dims = inference[value].dims or []
            if node.op_type == "Conv" and node.inputs:  # Its sizes follow those of its input.
                dims = dims[:2] + (inference[node.inputs[0]].dims or [])[2:]
            pairs = zip(dims, value.shape or (), strict=False)
            if any(x in dynamic and isinstance(n, int) and n >= 0 for x, n in pairs):
                return True
    return False
