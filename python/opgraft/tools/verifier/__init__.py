"""opgraft.verify: checks that an op or a model still computes the right results."""

import os
from typing import TYPE_CHECKING, Any

import wrapt

from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.tools.verifier.report import Report

if TYPE_CHECKING:
    from opgraft.tools.verifier import model, module, op
else:
    model = wrapt.lazy_import("opgraft.tools.verifier.model")
    module = wrapt.lazy_import("opgraft.tools.verifier.module")
    op = wrapt.lazy_import("opgraft.tools.verifier.op")


def verify(subject: Any, inputs: Any = None, **options: Any) -> Report:
    """Compares an op with its reference, or a model with its original.

    `subject` is an op, the path of an ONNX file, or a PyTorch model, which needs `inputs`. The
    options are those of `verify_op`, `verify_model` and `verify_module`.
    """
    if isinstance(subject, Op):
        return op.verify_op(subject, inputs, **options)
    if isinstance(subject, str | os.PathLike):
        return model.verify_model(subject, inputs, **options)
    if not hasattr(subject, "forward") or inputs is None:
        raise Error("verify takes an op, an ONNX file, or a PyTorch model and its inputs")
    return module.verify_module(subject, inputs, **options)
