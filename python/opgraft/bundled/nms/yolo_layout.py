"""Finds out how a YOLO file lays out its predictions, from its metadata or its last nodes.

The shape alone cannot tell: [1, 20, 8400] is 16 classes, or 15 and an angle, and YOLOX's raw
offsets have the same shape as YOLOv5's finished boxes.
"""

import ast
from typing import Any, NamedTuple

import onnx_ir as ir

from opgraft._core import Error
from opgraft.graph.inference import Inference


class Layout(NamedTuple):
    name: str
    channel_axis: int
    """The head is [images, channels, anchors] or [images, anchors, channels]."""
    has_objectness: bool = False
    has_angle: bool = False
    needs_decoding: bool = False
    """Whether a box is an offset from its grid cell and a logarithmic size, in strides."""

    @property
    def first_class(self) -> int:
        return 4 + self.has_objectness


YOLOV8 = Layout("yolov8", 1)
YOLOV8_OBB = Layout("yolov8-obb", 1, has_angle=True)
YOLOV5 = Layout("yolov5", 2, has_objectness=True)
YOLOX = Layout("yolox", 2, has_objectness=True, needs_decoding=True)
LAYOUTS = {each.name: each for each in (YOLOV8, YOLOV8_OBB, YOLOV5, YOLOX)}

_BY_TASK = {"detect": YOLOV8, "segment": YOLOV8, "pose": YOLOV8, "obb": YOLOV8_OBB}
_KEEP_CHANNELS = ("Cast", "Concat", "Flatten", "Identity", "Reshape", "Transpose")
_ASK = (
    "give --layout yolov8 for [images, 4 + classes, anchors], yolov8-obb if an angle follows, "
    "yolov5 for [images, anchors, 5 + classes] in pixels, or yolox if those are not decoded yet"
)


class Head(NamedTuple):
    layout: Layout
    classes: int
    extras: int
    """The channels after the classes: mask coefficients or keypoints."""
    evidence: str


class _Reading(NamedTuple):
    layout: Layout
    classes: int | None
    evidence: str


def read_head(
    model: ir.Model, inference: Inference, layout: str | None, classes: int | None
) -> Head:
    """Describes the model's first output. `layout` and `classes` are what the user has stated."""
    output = model.graph.outputs[0]
    dims, shown = inference[output].dims, f"output {output.name!r}"
    if _literal(model, "end2end") is True:
        raise Error("its metadata says end2end, so its head has already chosen the detections")
    if dims is None or len(dims) != 3:
        raise Error(f"a YOLO head has 3 axes, but {shown} has the shape {output.shape}")
    if not any(isinstance(each, int) for each in dims[1:]):
        raise Error(
            f"{shown} {output.shape} has no fixed number of channels: write that extent into the "
            "output's shape, or export the model without making it dynamic"
        )
    found = _from_metadata(model, dims) or _from_nodes(output, dims, inference)
    if layout is not None and (found is None or found.layout.name != layout):
        found = _Reading(LAYOUTS[layout], None, "--layout")
    if found is None:
        raise Error(f"the file does not tell the layout of {shown} {output.shape}: {_ASK}")

    form, channels = found.layout, dims[found.layout.channel_axis]
    if not isinstance(channels, int):
        raise Error(f"as {form.name}, {shown} {output.shape} has no fixed number of channels")
    anchors = dims[3 - form.channel_axis]
    room = channels - form.first_class - form.has_angle
    classes = found.classes if classes is None else classes
    if classes is None and isinstance(anchors, int) and anchors < channels:
        raise Error(
            f"as {form.name}, {shown} {output.shape} has more channels than anchors, so it is "
            "probably transposed; --classes confirms that it is not"
        )
    classes = room if classes is None else classes
    if not 1 <= classes <= room:
        raise Error(
            f"as {form.name}, {shown} {output.shape} has room for {max(room, 0)} classes"
            + (f", got {classes}" if room > 0 else "")
        )
    return Head(form, classes, room - classes, found.evidence)


def _literal(model: ir.Model, key: str) -> Any:
    """Ultralytics' exporters store Python's `str` of each value."""
    try:
        return ast.literal_eval(model.metadata_props.get(key, "None"))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return None


def _from_metadata(model: ir.Model, dims: list[Any]) -> _Reading | None:
    names, task = _literal(model, "names"), model.metadata_props.get("task")
    if not isinstance(names, dict | list):
        return None
    if task is None:  # The exporter of the YOLOv5 repository writes only these two keys.
        is_yolov5 = "stride" in model.metadata_props and dims[2] == 5 + len(names)
        return _Reading(YOLOV5, len(names), "its metadata") if is_yolov5 else None
    # RT-DETR has the task "detect" too, but its boxes and scores are along the last axis.
    if task not in _BY_TASK or (task == "detect" and dims[1] != 4 + len(names)):
        return None
    return _Reading(_BY_TASK[task], len(names), "its metadata")


def _from_nodes(output: ir.Value, dims: list[Any], inference: Inference) -> _Reading | None:
    """Each family joins its boxes and scores with a Concat of its own kind."""
    layout: Layout | None = None
    classes: int | None = None
    match _parts(output, dims[1], inference):
        case [(4, _), (int(classes), "Sigmoid"), (1, _)]:
            layout = YOLOV8_OBB
        case [(4, box), (int(classes), "Sigmoid"), *rest] if box != "Conv" and len(rest) < 2:
            layout = YOLOV8
    match _parts(output, dims[2], inference):
        case [(2, "Mul"), (2, "Mul"), (int(scores), _), *rest] if len(rest) < 2:
            layout, classes = YOLOV5, scores - 1
        case [(4, "Conv"), (1, "Sigmoid"), (int(classes), "Sigmoid")]:
            layout = YOLOX
    return None if layout is None else _Reading(layout, classes, "its last nodes")


def _parts(value: ir.Value, channels: Any, inference: Inference) -> list[tuple[Any, str]]:
    """Returns the width and the producer's type of each part that the channels are joined from."""
    while (node := value.producer()) and node.op_type in _KEEP_CHANNELS and node.inputs[0]:
        axis, parts = node.attributes.get_int("axis", 0), list(filter(None, node.inputs))
        shapes = [inference[each].dims or [] for each in (value, *parts)]
        is_ranked = all(-len(shape) <= axis < len(shape) for shape in shapes)
        if node.op_type == "Concat" and is_ranked and shapes[0][axis] == channels:
            sources = [source.op_type if (source := x.producer()) else "" for x in parts]
            return [(shape[axis], kind) for shape, kind in zip(shapes[1:], sources, strict=True)]
        value = parts[0]
    return []
