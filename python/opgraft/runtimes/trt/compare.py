"""Holds a freshly built engine against the model that it came from."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft.accuracy import relative_error
from opgraft.model_inputs import random_inputs
from opgraft.report import Finding
from opgraft.runtimes.trt.profile import Profile

# For whole models, whose errors add up. TensorRT computes fp32 products in TF32.
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
CHECK = "equals the source model"


def default_tolerance(model: ir.Model, precision: str | None) -> float:
    dtypes = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
    own = (
        "bf16"
        if ir.DataType.BFLOAT16 in dtypes
        else "fp16"
        if ir.DataType.FLOAT16 in dtypes
        else "fp32"
    )
    return max(TOLERANCES[own], TOLERANCES[precision or own])


def usual_inputs(model: ir.Model, profile: Profile) -> dict[str, np.ndarray]:
    """Random ones of the profile's usual shapes. For a shape input, the profile has its values."""
    shapes = {name: each.opt for name, each in profile.items()}
    values = {}
    for value in model.graph.inputs:
        name, shape = value.name or "", value.shape
        if (
            name in shapes
            and value.dtype
            and shape
            and shape.is_static()
            and shapes[name] != shape.numpy()
        ):
            values[name] = np.array(shapes.pop(name), value.dtype.numpy()).reshape(shape.numpy())
    return random_inputs(model, shapes) | values


def compare_outputs(
    found: Mapping[str, np.ndarray], expected: Sequence[np.ndarray], tolerance: float
) -> Finding:
    errors = {
        name: relative_error(array, wanted)
        for (name, array), wanted in zip(found.items(), expected, strict=True)
    }
    worst = max(errors, key=errors.__getitem__)
    detail = f"output {worst!r} has a relative error of {errors[worst]:.1e}"
    detail += f"; the tolerance is {tolerance:g}"
    return Finding("engine", CHECK, "passed" if errors[worst] <= tolerance else "failed", detail)
