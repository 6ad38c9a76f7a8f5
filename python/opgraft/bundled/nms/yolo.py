"""Appends detection_nms to a YOLO model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.bundled.nms import detection_nms
from opgraft.bundled.nms.lowering import halves
from opgraft.bundled.nms.yolo_layout import Head, read_head
from opgraft.graph.bodies import renew_bodies, standard_opset
from opgraft.graph.builder import FLOAT, INT64, Builder
from opgraft.graph.edits import Editor
from opgraft.graph.inference import Inference
from opgraft.graph.needs import record_needs
from opgraft.graph.nodes import all_nodes, label

OUTPUTS = ("count", "boxes", "scores", "classes", "indices")
YOLOX_STRIDES = (8, 16, 32)
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def append_nms(
    model: ir.Model,
    attributes: Mapping[str, Any],
    *,
    layout: str | None = None,
    classes: int | None = None,
    strides: Sequence[int] | None = None,
) -> Head:
    """Replaces the first output with the detections. `attributes` are those of the op."""
    for node in all_nodes(model):
        if node.op_type == "NonMaxSuppression" or "nms" in node.op_type.lower():
            raise Error(f"the model already has NMS, in {label(node)} ({node.op_type})")
    model.graph.sort()
    inference, output = Inference(model), model.graph.outputs[0]
    for _ in inference.walk(model.graph):
        pass
    head = read_head(model, inference, layout, classes)
    if inference[output].dtype not in _FLOATS:
        raise Error(f"output {output.name!r} must be fp32, fp16 or bf16, got {output.dtype}")
    if strides is not None and not head.layout.needs_decoding:
        raise Error(f"--strides is for the layout yolox, got {head.layout.name}")
    g = Builder(standard_opset(model))
    if g.opset < 11:
        raise Error(f"the model must have opset 11 or later, got {g.opset}")

    rows = g.Transpose(output, perm=[0, 2, 1]) if head.layout.channel_axis == 1 else output

    def channels(start: int, count: int) -> ir.Value:
        return g.Slice(rows, [start], [start + count], [2])

    boxes, scores = channels(0, 4), channels(head.layout.first_class, head.classes)
    end = head.layout.first_class + head.classes
    if head.layout.has_objectness:
        scores = g.Mul(scores, channels(4, 1))
    if head.layout.has_angle:
        boxes = g.Concat(boxes, channels(end + head.extras, 1), axis=2)
    if head.layout.needs_decoding:
        strides = YOLOX_STRIDES if strides is None else strides
        boxes = _decoded(g, boxes, _image(model, inference, strides), strides)
    results = g.call(detection_nms, [boxes, scores], center_boxes=True, **attributes)
    outputs = dict(zip(OUTPUTS, results, strict=True))
    if head.extras:
        outputs["extras"] = _rows_at(g, channels(end, head.extras), outputs["indices"], head.extras)
    _install(model, g.nodes, outputs, inference)
    return head


def _image(model: ir.Model, inference: Inference, strides: Sequence[int]) -> ir.Value:
    """Returns the input whose size gives the grids, after checking the strides against it."""
    inputs = (x for x in model.graph.inputs if not x.is_initializer())
    images = [x for x in inputs if inference[x].rank == 4]
    if len(images) != 1:
        raise Error(f"the layout yolox needs one input of 4 axes, got {len(images)}")
    if not strides or min(strides) < 1:
        raise Error(f"the strides must be at least 1, got {list(strides)}")
    *_, height, width = inference[images[0]].dims or []
    if width in (1, 3):
        raise Error(
            f"the layout yolox needs an image with its channels first, got {images[0].shape}"
        )
    _, anchors, _ = inference[model.graph.outputs[0]].dims or []
    if all(isinstance(extent, int) for extent in (height, width, anchors)):
        cells = sum((height // stride) * (width // stride) for stride in strides)
        if cells != anchors:
            raise Error(
                f"the strides {list(strides)} give {cells} anchors for an image of {height} x "
                f"{width}, but the head has {anchors}: give --strides"
            )
    return images[0]


def _decoded(g: Builder, boxes: ir.Value, image: ir.Value, strides: Sequence[int]) -> ir.Value:
    """Turns YOLOX's predictions into centres and sizes in pixels."""
    levels = []
    for stride in strides:
        height, width = (g.Div(g.Gather(g.Shape(image), axis), stride) for axis in (2, 3))
        cell = g.unsqueezed(g.Range(0, g.Mul(height, width), 1), [1])
        row = g.Div(cell, width)
        column = g.Sub(cell, g.Mul(row, width))
        levels.append(g.Concat(column, row, g.Expand([stride], g.Shape(cell)), axis=1))
    cells = g.Cast(g.Concat(*levels, axis=0), to=FLOAT)
    corner, scale = g.Slice(cells, [0], [2], [1]), g.Slice(cells, [2], [3], [1])
    offset, log_size = halves(g, g.widened(boxes))
    return g.Mul(g.Concat(g.Add(offset, corner), g.Exp(log_size), axis=2), scale)


def _rows_at(g: Builder, values: ir.Value, indices: ir.Value, width: int) -> ir.Value:
    """Gathers each detection's row. A row of zeros is put in front, for the index -1."""
    positions = g.Cast(g.unsqueezed(g.Add(indices, np.int32(1)), [2]), to=INT64)
    padded = g.Pad(values, [0, 1, 0, 0, 0, 0])
    return g.GatherElements(padded, g.Expand(positions, [1, 1, width]), axis=1)


def _install(
    model: ir.Model, nodes: Sequence[ir.Node], outputs: Mapping[str, ir.Value], inference: Inference
) -> None:
    graph, editor = model.graph, Editor(model)
    others = graph.outputs[1:]
    for value in (*graph.inputs, *others):
        if value.name in outputs:
            raise Error(f"the model already has an input or an output named {value.name!r}")
    made = (value for node in all_nodes(model) for value in node.outputs)
    for value in (*made, *list(graph.initializers.values())):
        if value.name in outputs:
            value.name = editor.fresh_name(value.name)
    for node in nodes:
        node.name = editor.fresh_name("nms")
        inference.infer(node)
        for value in node.outputs:
            value.name, value.shape = editor.fresh_name("nms"), inference[value].shape()
            if dtype := inference[value].dtype:
                value.dtype = dtype
    for name, value in outputs.items():
        value.name = name
    graph.extend(nodes)
    graph.outputs[:] = [*outputs.values(), *others]
    model.opset_imports[detection_nms.name.domain] = 1
    renew_bodies(model, [str(detection_nms.name)])
    record_needs(model)
