"""Widens the inputs of Unique, which ONNX Runtime has for only a few types."""

import onnx_ir as ir

from opgraft.graph.bodies import standard_opset
from opgraft.graph.builder import FLOAT, INT64, Builder
from opgraft.graph.edits import Editor
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import all_nodes, is_custom

Type = ir.DataType
_WIDER = {
    **dict.fromkeys((Type.BOOL, Type.UINT8, Type.INT16, Type.INT32), INT64),
    **dict.fromkeys((Type.FLOAT16, Type.BFLOAT16), FLOAT),
}


def widen_unique(model: ir.Model) -> list[ir.Node]:
    """Returns the old nodes."""
    if not any(node.op_type == "Unique" for node in all_nodes(model)):
        return []
    inference, editor, changed = Inference(model), Editor(model), []
    for node in inference.walk(model.graph):
        dtype = inference[node.inputs[0]].dtype if node.op_type == "Unique" else None
        if dtype is None or dtype not in _WIDER or is_custom(node):
            continue
        g = Builder(standard_opset(model))
        attributes = {name: each.value for name, each in node.attributes.items()}
        wide = g.Cast(node.inputs[0], to=_WIDER[dtype])
        values, *others = g.node("Unique", [wide], attributes, len(node.outputs))
        outputs = [g.Cast(values, to=int(dtype)), *others]
        editor.replace(node, g.nodes, outputs)
        changed.append(node)
    return changed
