"""Steps through the subgraphs of If, Loop, Scan and SequenceMap, as ONNX defines them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft._core import Error

MAX_ITERATIONS = 64

# Runs a subgraph on a value for each of its inputs, and returns its outputs.
RunGraph = Callable[[ir.Graph, list[Any]], list[Any]]


def run_subgraphs(node: ir.Node, given: list[Any], run: RunGraph) -> None:
    """Calls `run` as the node would, for up to MAX_ITERATIONS. `given` has the node's inputs."""
    if node.op_type == "If":
        run(node.attributes["then_branch" if given[0].item() else "else_branch"].as_graph(), [])
    elif node.op_type == "Loop":
        _loop(node.attributes["body"].as_graph(), given, run)
    elif node.op_type == "Scan" and node.version != 8:  # That version has a batch axis.
        _scan(node, given, run)
    elif node.op_type == "SequenceMap":
        for index in _iterations(len(given[0])):
            items = [each[index] if isinstance(each, list) else each for each in given]
            run(node.attributes["body"].as_graph(), items)
    else:
        raise Error(f"verify cannot step into this {node.op_type}")


def _iterations(count: int) -> range:
    return range(min(count, MAX_ITERATIONS))


def _loop(body: ir.Graph, given: list[Any], run: RunGraph) -> None:
    count, condition, *carried = given + [None] * (2 - len(given))
    condition = np.array(True) if condition is None else condition
    for index in _iterations(MAX_ITERATIONS if count is None else count.item()):
        if not condition.item():
            return
        outputs = run(body, [np.array(index, np.int64), condition, *carried])
        condition, *carried = outputs[: 1 + len(carried)]


def _scan(node: ir.Node, given: list[Any], run: RunGraph) -> None:
    count = node.attributes["num_scan_inputs"].as_int()
    state, scanned = given[:-count], given[-count:]
    axes = node.attributes.get_ints("scan_input_axes") or [0] * count
    directions = node.attributes.get_ints("scan_input_directions") or [0] * count
    ordered = [
        np.moveaxis(array, axis, 0)[:: -1 if is_reversed else 1]
        for array, axis, is_reversed in zip(scanned, axes, directions, strict=True)
    ]
    for index in _iterations(len(ordered[0])):
        slices = [array[index, ...] for array in ordered]
        state = run(node.attributes["body"].as_graph(), [*state, *slices])[: len(state)]
