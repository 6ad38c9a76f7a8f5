"""How an op declares which ONNX nodes and PyTorch calls it can replace, and when it should."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opgraft._core import Error

if TYPE_CHECKING:
    import onnx_ir as ir


class Advice(NamedTuple):
    """Whether to make a replacement, and the reason, which is shown to the user."""

    take: bool
    why: str


class ForSpeed(Advice):
    """Advice to take that a measurement may overrule. It may overrule any advice to leave, too."""


def take(why: str) -> Advice:
    """For a replacement without which the model would be wrong, or would not load."""
    return Advice(True, why)


def take_for_speed(why: str) -> Advice:
    return ForSpeed(True, why)


def leave(why: str) -> Advice:
    return Advice(False, why)


def is_needed(advice: Advice) -> bool:
    return advice.take and not isinstance(advice, ForSpeed)


def everywhere(advice: Advice) -> dict[str, Advice]:
    """Returns the same advice for every target."""
    return dict.fromkeys(("pytorch", "tensorrt", "onnxruntime"), advice)


def only_if_needed(advice: Mapping[str, Advice], why: str) -> dict[str, Advice]:
    """Withdraws the advice to take for speed, where the surroundings would undo the gain."""
    return {key: leave(why) if isinstance(x, ForSpeed) else x for key, x in advice.items()}


THIRD_PARTY = everywhere(take("it is another project's custom node"))
UNTIMED = leave("TensorRT has a layer for it, which has not been timed against the op")
FASTER_THAN_ONNX_RUNTIME = take_for_speed(
    "ONNX Runtime's CPU kernel has been measured to be slower"
)
FASTER_THAN_PYTORCH = take_for_speed("PyTorch's kernels have been measured to be slower")


class Inexact(Error):
    """A mapping raises this for a form that the op does not reproduce exactly."""


@dataclasses.dataclass
class NodeMatch:
    outputs: Sequence[ir.Value]
    advice: Mapping[str, Advice]
    """Maps each target to its advice."""


class NodeMapping(NamedTuple):
    domains: Collection[str]
    op_type: str
    convert: Callable[[ir.Node, Any, Any], NodeMatch | None]
    """Gets the node, a `Builder` and the model's `Inference`, and builds the replacement.

    None means that the node has nothing to do with the op.
    """
    swallows: str = ""
    """If the mapping replaces a whole subgraph that ends in the node: a type of node inside that
    subgraph. Such mappings run before those for single nodes.
    """


class NetworkMapping(NamedTuple):
    """For nodes that make sense only together. Either all of them are replaced, or none."""

    domains: Collection[str]
    op_types: Collection[str]
    convert: Callable[[ir.Model], str]
    """Rewrites the model's main graph in place. Returns what the user must know, or ""."""
    ops: Sequence[Any]
    """The ops whose nodes it may add."""


@dataclasses.dataclass
class CallMatch:
    run: Callable[[], Any]
    advice: Mapping[str, Advice]
    is_small: Callable[[], bool] | None = None
    """Whether redirecting the call costs more time than the op saves. An export never asks."""


# The key is a PyTorch function, or the name of a torch.ops entry such as "torchvision::nms". The
# value takes the same arguments, and says how the op would make the call.
CallMappings = Mapping[Any, Callable[..., CallMatch]]


class FunctionMapping(NamedTuple):
    """Matches a function that each project implements itself. Arguments are passed by name."""

    fits: Callable[[Collection[str]], bool]
    convert: Callable[[Mapping[str, Any]], CallMatch]
    probe: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """Returns fp32 test arguments, on which a function with another meaning would give other
    results than the op.
    """
    known: tuple[str, str] | None = None
    """The module and the name of a library's function, which matches wherever it is called from."""
    compares_example: bool = False
    """Whether to compare on the example's arguments too. That does not suit an op such as NMS,
    where tied scores allow more than one right result.
    """
