"""Runs part of a graph on test inputs, to check that a replacement computes the same."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft.base.mappings import Inexact
from opgraft.graph.inference import Inference, fixed_tensor
from opgraft.graph.nodes import inputs_and_captures
from opgraft.graph.widen import HALVES
from opgraft.runtimes.node_runner import NodeRunner

_MAX_NODES = 2000


def _in_fp32(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(_in_fp32, given))
    is_float = given.dtype == np.float64 or ir.DataType.from_numpy(given.dtype) in HALVES
    return given.astype(np.float32) if is_float else given


class Probe:
    """`probe[value]` computes a value in fp32, from `inputs`, constants and known shapes."""

    def __init__(self, inference: Inference, inputs: Mapping[ir.Value, np.ndarray]) -> None:
        self._inference = inference
        self._runner = NodeRunner(inference.model)
        self._known = {value: _in_fp32(array) for value, array in inputs.items()}
        self._extents = {
            name: extent
            for value, array in inputs.items()
            for name, extent in zip(inference[value].dims or (), array.shape, strict=False)
            if isinstance(name, str)
        }

    def __getitem__(self, wanted: ir.Value) -> Any:
        pending, budget = [wanted], _MAX_NODES
        while pending:
            value = pending[-1]
            if value in self._known or self._look_up(value):
                pending.pop()
                continue
            if (node := value.producer()) is None or (budget := budget - 1) < 0:
                raise Inexact(f"the subgraph also depends on {value.name}")
            if missing := [x for x in inputs_and_captures(node) if x not in self._known]:
                pending += missing
            else:
                results = map(_in_fp32, self._runner.run(node, self._known))
                named = (value for value in node.outputs if value.name != "")
                self._known.update(zip(named, results, strict=False))
        return self._known[wanted]

    def _look_up(self, value: ir.Value) -> bool:
        fact = self._inference[value]
        items = [self._extents.get(item, item) for item in fact.contents or [None]]
        if (tensor := fixed_tensor(self._inference.model, value)) is not None:
            self._known[value] = _in_fp32(tensor.numpy())
        elif fact.dtype and all(isinstance(item, int | float) for item in items):
            self._known[value] = np.array(items if fact.dims else items[0], fact.dtype.numpy())
        return value in self._known
