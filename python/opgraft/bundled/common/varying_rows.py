"""Helps ONNX's exporter with a number of rows that depends on the data."""

from typing import Any

from opgraft.bundled.common.op import loaded_torch


def assume_not_empty(rows: Any) -> None:
    """Batch norm asks whether its input is empty, which ends `torch.export` for such a number.

    The ONNX file does not keep the assumption, and takes zero rows.
    """
    torch = loaded_torch()
    is_exported = isinstance(rows, torch.SymInt) and torch.onnx.is_in_onnx_export()
    if is_exported and torch.fx.experimental.symbolic_shapes.has_free_unbacked_symbols(rows):
        torch._check(rows > 0)
