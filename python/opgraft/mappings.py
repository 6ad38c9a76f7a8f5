"""How an op says which nodes and PyTorch calls it can stand in for, and where that pays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opgraft._core import Error

if TYPE_CHECKING:
    import onnx_ir as ir

    from opgraft.graph.builder import Builder
    from opgraft.graph.inference import Inference
    from opgraft.op import Op


class Advice(NamedTuple):
    take: bool
    why: str


def take(why: str) -> Advice:
    return Advice(True, why)


def leave(why: str) -> Advice:
    return Advice(False, why)


def everywhere(advice: Advice) -> dict[str, Advice]:
    return dict.fromkeys(("pytorch", "tensorrt", "onnxruntime"), advice)


FOREIGN = everywhere(take("it is another project's custom node"))
UNTIMED = leave("TensorRT has a layer for it, which has not been timed beside the op")
FASTER_THAN_ONNX_RUNTIME = take("ONNX Runtime's CPU kernel has been measured to be slower")
FASTER_THAN_PYTORCH = take("PyTorch's kernels have been measured to be slower")


class Inexact(Error):
    """A mapping raises this for a form that the op does not reproduce exactly."""


@dataclasses.dataclass
class NodeMatch:
    outputs: Sequence[ir.Value]
    advice: Mapping[str, Advice]
    """For each target."""


class NodeMapping(NamedTuple):
    domains: Collection[str]
    op_type: str
    convert: Callable[[ir.Node, Builder, Inference], NodeMatch | None]
    """Builds the replacement. None means that the node is no instance of the op at all."""
    swallows: str = ""
    """If the node ends a subgraph: a type of node in it, which the other mappings must wait for."""


@dataclasses.dataclass
class CallMatch:
    run: Callable[[], Any]
    advice: Mapping[str, Advice]


# A PyTorch function, and one with the same parameters that says how the op would make the call.
CallMappings = Mapping[Callable[..., Any], Callable[..., CallMatch]]


class FunctionMapping(NamedTuple):
    """For functions that each project writes anew. Arguments come by their parameters' names."""

    fits: Callable[[Collection[str]], bool]
    convert: Callable[[Mapping[str, Any]], CallMatch]
    probe: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    """Arguments in fp32 on which a function with another meaning would differ from the op."""


@dataclasses.dataclass(frozen=True)
class Decision:
    where: str
    """A node's name, or the file and line of a call."""
    source: str
    op: str
    grafted: bool
    why: str


class Policy:
    """By default the target decides. `ops` takes every form of the ops it names, and no others."""

    def __init__(
        self, target: str, targets: Sequence[str], ops: Sequence[str] | None, known: Sequence[Op]
    ) -> None:
        if target not in targets:
            raise Error(f"the target must be one of {', '.join(targets)}, got {target!r}")
        self.target = target
        names = {spelling: op for op in known for spelling in (op.name.name, op.name.qualified)}
        words = [ops] if isinstance(ops, str) else ops or []
        if unknown := [word for word in words if word != "all" and word not in names]:
            choices = ", ".join(op.name.name for op in known)
            raise Error(f"ops must be all, or among {choices}, got {unknown[0]!r}")
        chosen = known if "all" in words else [names[word] for word in words]
        self._chosen = None if ops is None else chosen

    def decide(self, op: Op, advice: Mapping[str, Advice]) -> Advice:
        if self._chosen is None:
            return advice[self.target]
        return take("it was asked for") if op in self._chosen else leave("it was not asked for")
