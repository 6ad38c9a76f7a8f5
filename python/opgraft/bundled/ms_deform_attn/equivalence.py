"""Decides whether a subgraph that looks like deformable attention equals the op on all inputs.

A comparison on random inputs misses a Clip that they do not reach, and a Slice that is longer than
they are. So the subgraph must also consist of the expected nodes alone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.base.accuracy import KERNEL_BOUNDS, relative_error
from opgraft.base.mappings import Inexact
from opgraft.bundled.ms_deform_attn.views import TO_THE_END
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
_ELEMENT_TOLERANCE = 2e-3


def near_miss(difference: str) -> Inexact:
    return Inexact(f"it looks like deformable attention, but {difference}")


def is_equivalent(
    found: ir.Value, original: ir.Value, inference: Inference, sizes: Sequence[Shapes]
) -> bool:
    """Returns False if the results differ on random inputs. Raises if they may differ on others.

    Each entry of `sizes` gives the shapes of the subgraph's inputs, with the value first. If the
    images or queries are dynamic, a second entry has other numbers of them.
    """
    random, probes = np.random.default_rng(0), []
    for shapes in sizes:
        probes.append(probe := Probe(inference, {x: random.random(n) for x, n in shapes.items()}))
        if not _agree(probe[found], probe[original]):
            return False
    nodes = list(_nodes_between(sizes[0], original, inference))
    for node in nodes:
        if node.attributes.get_string("padding_mode", "zeros") != "zeros":
            raise near_miss("it does not pad with zeros")
        for axis in _selected_axes(node, probes[0]):
            if len({_data(node, probe).shape[axis] for probe in probes}) > 1:
                raise near_miss("it selects among its images or queries")
    levels = [_data(node, probes[0]) for node in nodes if node.op_type == "GridSample"]
    if not _hold_the_pixels_of(probes[0][next(iter(sizes[0]))], levels):
        raise near_miss("it changes some pixels of its value")
    return True


def _data(node: ir.Node, probe: Probe) -> np.ndarray:
    [value] = filter(None, node.inputs[:1])
    return np.asarray(probe[value])


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """The second test shows a single wrong element, which the first would average away."""
    is_close = relative_error(found, expected) < KERNEL_BOUNDS["float32"]
    return is_close and np.allclose(found, expected, _ELEMENT_TOLERANCE, _ELEMENT_TOLERANCE)


def _hold_the_pixels_of(value: np.ndarray, levels: Sequence[np.ndarray]) -> bool:
    """The random points read few pixels, so all are compared here, with the planes in any order."""
    by_pixel = np.concatenate([x.reshape(-1, x.shape[2] * x.shape[3]).T for x in levels])
    expected = value.swapaxes(0, 1).reshape(len(by_pixel), -1)
    return np.allclose(np.sort(by_pixel), np.sort(expected), _ELEMENT_TOLERANCE)


def _nodes_between(
    inputs: Collection[ir.Value], output: ir.Value, inference: Inference
) -> Iterator[ir.Node]:
    """Follows the data, and not the shapes, from the output back. Levels come in order."""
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
        pending += node.inputs[:1] if node.op_type in _WITH_ONE_DATA_INPUT else node.inputs[::-1]


def _selected_axes(node: ir.Node, probe: Probe) -> list[int]:
    """Returns the axes of which the node may leave out a part."""
    if node.op_type in ("Gather", "Split", "SplitToSequence"):
        return [node.attributes.get_int("axis", 0)]
    if node.op_type != "Slice":
        return []
    given = {index: probe[value] for index, value in enumerate(node.inputs) if value is not None}
    starts, ends = given[1], given[2]
    axes, steps = given.get(3, np.arange(len(starts))), given.get(4, 1)
    is_whole = (starts == 0) & (ends >= TO_THE_END) & (steps == 1)
    return list(map(int, axes[~is_whole]))
