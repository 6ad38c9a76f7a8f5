"""opgraft.verify: is the result still right?"""

import os
from typing import Any

from opgraft._core import Error
from opgraft.op import Op
from opgraft.verifier.report import Report


def verify(subject: Any, inputs: Any = None, **options: Any) -> Report:
    """Holds an op against its reference, or a model against its original.

    `subject` is an op, the path of an ONNX file, or a PyTorch model with its `inputs`. The options
    are those of `verify_op`, `verify_model` and `verify_module`.
    """
    if isinstance(subject, Op):
        from opgraft.verifier.op import verify_op

        if inputs is not None:
            raise Error("verify chooses an op's inputs itself")
        return verify_op(subject, **options)
    if isinstance(subject, str | os.PathLike):
        from opgraft.verifier.model import verify_model

        return verify_model(subject, inputs, **options)
    if not hasattr(subject, "forward") or inputs is None:
        raise Error("verify takes an op, an ONNX file, or a PyTorch model and its inputs")
    from opgraft.verifier.module import verify_module

    return verify_module(subject, inputs, **options)
