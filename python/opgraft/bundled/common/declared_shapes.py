"""Corrects what other projects' exporters declare about a custom node's outputs."""

import onnx_ir as ir


def forget_extents(*values: ir.Value) -> None:
    """Makes the first extent unknown. Autoware's exporter gives it that of the node's input."""
    for value in values:
        if value.shape is not None and value.shape.rank() > 0:
            value.shape = ir.Shape([None, *value.shape[1:]])
