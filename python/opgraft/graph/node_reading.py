"""Reads the attributes and inputs of nodes that other tools have written."""

from collections.abc import Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import is_custom

Choice = TypeVar("Choice")
# TensorRT finds a plugin by the node's type alone, so exporters put it in any domain.
ANY_DOMAIN = ("*",)
OPEN_MMLAB_DOMAINS = ("mmdeploy", "mmcv", *ANY_DOMAIN)
NVIDIA_DOMAINS = ("", "TRT", "trt.plugins", *ANY_DOMAIN)
_MAX_IMAGE_SIDE = 2**13  # The anchors of such an image are stored in the file.


def find_attribute(node: ir.Node, name: str) -> ir.Attr | None:
    """Ignores underscores in the name."""
    alike = (
        x for key, x in node.attributes.items() if key.replace("_", "") == name.replace("_", "")
    )
    return next(alike, None)


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    """Returns an attribute, which must have the default's type."""
    if (found := find_attribute(node, name)) is None:
        return default
    value = list(found.value) if isinstance(found.value, tuple) else found.value
    if is_custom(node):
        value = _in_form_of(default, value)
    if not isinstance(value, type(default)):
        raise Inexact(f"its {found.name} must be {type(default).__name__}, got {value!r:.60}")
    return value


def required_attribute(node: ir.Node, name: str, example: Any) -> Any:
    """Returns an attribute, which must exist and have the example's type."""
    if find_attribute(node, name) is None:
        raise Inexact(f"it must have the attribute {name}")
    return attribute(node, name, example)


def positive_attribute(node: ir.Node, name: str) -> int:
    number: int = required_attribute(node, name, 0)
    if number < 1:
        raise Inexact(f"its {name} must be positive, got {number}")
    return number


def positive_numbers(node: ir.Node, name: str, count: int | None = None) -> list[float]:
    """Returns a list attribute, which must have `count` items, or by default at least one."""
    numbers = required_attribute(node, name, [])
    is_positive = all(isinstance(x, int | float) and x > 0 for x in numbers)
    if not numbers or not is_positive or count not in (None, len(numbers)):
        wanted = f"{count} positive numbers" if count else "positive numbers"
        raise Inexact(f"its {name} must be {wanted}, got {numbers!r:.60}")
    return list(map(float, numbers))


def image_size(node: ir.Node, default: list[int]) -> list[int]:
    """Returns the height and the width, which end the attribute of NVIDIA's Mask R-CNN plugins."""
    size: list[int] = attribute(node, "image_size", default)
    if len(size) != len(default) or not 1 <= min(size) <= max(size) <= _MAX_IMAGE_SIDE:
        wanted = f"{len(default)} numbers from 1 to {_MAX_IMAGE_SIDE}"
        raise Inexact(f"its image_size must be {wanted}, got {size}")
    return size[-2:]


def _in_form_of(example: Any, value: Any) -> Any:
    """A plugin gets an attribute as a bare array, so exporters mix numbers, lists and tensors."""
    if isinstance(value, ir.TensorProtocol):
        value = value.numpy().ravel().tolist()
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(example, list):
        return [value] * max(len(example), 1) if isinstance(value, int | float) else value
    if isinstance(example, bytes) and isinstance(value, str):
        return value.encode()
    if isinstance(example, float) and isinstance(value, int):
        return float(value)
    if isinstance(example, int) and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def known_type(inference: Inference, value: ir.Value | None) -> ir.DataType:
    if (dtype := inference[value].dtype) is None:
        raise Inexact("the type of its input is not known")
    return dtype


def known_rank(inference: Inference, value: ir.Value | None) -> int:
    if (rank := inference[value].rank) is None:
        raise Inexact("the rank of its input is not known")
    return rank


def numbered(name: str, number: int, choices: Sequence[Choice]) -> Choice:
    """Returns the choice that an integer attribute selects."""
    if number not in range(len(choices)):
        raise Inexact(f"its {name} must be 0 to {len(choices) - 1}, got {number}")
    return choices[number]


def typed_inputs(
    node: ir.Node, inference: Inference, count: int, optional: int = 0, outputs: int = 1
) -> list[ir.Value]:
    """Returns the first `count` inputs, after checking the numbers of inputs and outputs.

    A standard node allows types that the op lacks, so its input types must be known.
    """
    inputs = [value for value in node.inputs[:count] if value is not None]
    has_more = is_custom(node) and node.inputs[count + optional :]
    if len(inputs) != count or len(node.outputs) != outputs or has_more:
        wanted = f"{count} inputs and {'one output' if outputs == 1 else f'{outputs} outputs'}"
        raise Inexact(f"it must have {wanted}, got {len(node.inputs)} and {len(node.outputs)}")
    if not is_custom(node) and any(inference[value].dtype is None for value in inputs):
        raise Inexact("the type of its input is not known")
    return inputs
