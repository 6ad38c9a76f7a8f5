"""Reads the attributes and inputs of nodes that other tools have written."""

from collections.abc import Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import is_custom

Choice = TypeVar("Choice")
OPEN_MMLAB_DOMAINS = ("mmdeploy", "mmcv")
NVIDIA_DOMAINS = ("", "TRT", "trt.plugins")


def attribute(node: ir.Node, name: str, default: Any) -> Any:
    """Returns an attribute, which must have the default's type. Ignores underscores in its name."""
    for key, found in node.attributes.items():
        if key.replace("_", "") == name.replace("_", ""):
            value = list(found.value) if isinstance(found.value, tuple) else found.value
            if isinstance(default, bytes) and isinstance(value, str):
                return value.encode()
            if not isinstance(value, type(default)):
                raise Inexact(f"its {key} must be {type(default).__name__}, got {value!r:.60}")
            return value
    return default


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
