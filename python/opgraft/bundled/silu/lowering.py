"""SiLU in standard ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from opgraft.graph.builder import Builder


def silu(g: Builder, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any]) -> ir.Value:
    x = g.widened(inputs[0])
    return g.narrowed(g.Mul(x, g.Sigmoid(x)), like=inputs[0])
