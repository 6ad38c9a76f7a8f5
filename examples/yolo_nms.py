"""Appends detection_nms to an ONNX file whose output is a YOLO head, [N, 4 + classes, anchors].

python examples/yolo_nms.py yolo.onnx yolo_nms.onnx
"""

import argparse

import onnx_ir as ir

from opgraft import ops
from opgraft.graph.bodies import renew_bodies, standard_opset
from opgraft.graph.builder import Builder
from opgraft.graph.files import load_model, save_model
from opgraft.graph.needs import record_needs
from opgraft.runtimes.fold import fold


def append_nms(model: ir.Model) -> None:
    graph = Builder(standard_opset(model))
    anchors = graph.Transpose(model.graph.outputs[0], perm=[0, 2, 1])
    boxes = graph.Slice(anchors, [0], [4], [2])
    scores = graph.Slice(anchors, [4], [2**31], [2])
    outputs = graph.call(
        ops.detection_nms,
        [boxes, scores],
        score_threshold=0.25,
        iou_threshold=0.45,
        max_detections=100,
        center_boxes=True,
        best_class_only=True,
    )
    for value, argument in zip(outputs, ops.detection_nms.schema.outputs, strict=True):
        value.name = argument.name
    model.graph.extend(graph.nodes)
    model.graph.outputs[:] = outputs
    model.opset_imports["opgraft"] = 1

    fold(model)  # Infers the outputs' types and shapes.
    renew_bodies(model, [str(ops.detection_nms.name)])  # Lets the file run without the library.
    record_needs(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("target")
    args = parser.parse_args()
    append_nms(model := load_model(args.source))
    save_model(model, args.target)


if __name__ == "__main__":
    main()
