"""Decides whether a subgraph that looks like deformable attention equals the op on all inputs.

A comparison on random inputs misses a Clip that they do not reach, and a Slice that is longer than
they are. So the subgraph must also consist of the expected nodes alone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.base.accuracy import KERNEL_BOUNDS, relative_error
from opgraft.base.mappings import Inexact
from opgraft.graph.inference import Inference
from opgraft.graph.patterns import constant_array
from opgraft.runtimes.probe import Probe

Shapes = Mapping[ir.Value, Sequence[int]]

DATA_MOVEMENT_NODES = {
    "Cast", "Flatten", "Gather", "Identity", "Reshape", "SequenceAt", "Slice", "Split",
    "SplitToSequence", "Squeeze", "Transpose", "Unsqueeze",
}  # fmt: skip
_WITH_ONE_DATA_INPUT = DATA_MOVEMENT_NODES | {"CastLike", "ReduceSum"}
_WITH_DATA_INPUTS_ONLY = {"Concat", "GridSample", "Mul", "Sub"}
_TO_THE_END = 2**31 - 1  # A Slice's end from here on means "all".


def near_miss(difference: str) -> Inexact:
    return Inexact(f"it looks like deformable attention, but {difference}")


def is_equivalent(
    found: ir.Value, original: ir.Value, inference: Inference, sizes: Sequence[Shapes]
) -> bool:
    """`sizes` has the shapes of the subgraph's inputs twice if some are dynamic, and else once.

    Returns False if the results differ. Raises if they agree only on these inputs.
    """
    random, probes = np.random.default_rng(0), []
    for shapes in sizes:
        probes.append(probe := Probe(inference, {x: random.random(n) for x, n in shapes.items()}))
        if not relative_error(probe[found], probe[original]) < KERNEL_BOUNDS["float32"]:
            return False
    for node in _nodes_between(sizes[0], original, inference):
        if node.attributes.get_string("padding_mode", "zeros") != "zeros":
            raise near_miss("it does not pad with zeros")
        for axis in _selected_axes(node, probes[0]):
            if len({probe[node.inputs[0]].shape[axis] for probe in probes}) > 1:
                raise near_miss("it selects among its images or queries")
    return True


def _nodes_between(
    inputs: Collection[ir.Value], output: ir.Value, inference: Inference
) -> Iterator[ir.Node]:
    """Follows the data, and not the shapes, from the output back to the inputs."""
    pending: list[ir.Value | None] = [output]
    seen = set()
    while pending:
        value = pending.pop()
        if value is None or value in inputs or constant_array(value, inference) is not None:
            continue
        if (node := value.producer()) is None or node in seen:
            continue
        if node.op_type not in _WITH_ONE_DATA_INPUT | _WITH_DATA_INPUTS_ONLY:
            raise near_miss(f"it also has a {node.op_type}")
        seen.add(node)
        yield node
        pending += node.inputs[:1] if node.op_type in _WITH_ONE_DATA_INPUT else node.inputs


def _selected_axes(node: ir.Node, probe: Probe) -> list[int]:
    """Returns the axes of which the node may leave out a part."""
    if node.op_type in ("Gather", "Split", "SplitToSequence"):
        return [node.attributes.get_int("axis", 0)]
    if node.op_type != "Slice":
        return []
    starts, ends, axes, steps = (x and probe[x] for x in (*node.inputs[1:], None, None)[:4])
    axes = range(len(starts)) if axes is None else axes
    is_whole = (starts == 0) & (ends >= _TO_THE_END) & (steps is None or steps == 1)
    return [int(axis) for axis, whole in zip(axes, is_whole, strict=True) if not whole]
