"""Holds a freshly built engine against the model that it came from."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.accuracy import relative_error
from opgraft.examples import random_array
from opgraft.report import Finding
from opgraft.runtimes.trt.profile import Profile

# For whole models, whose errors add up. TensorRT computes fp32 products in TF32.
TOLERANCES = {"fp32": 1e-2, "fp16": 3e-2, "bf16": 1e-1}
CHECK = "equals the source model"


def default_tolerance(model: ir.Model, precision: str | None) -> float:
    dtypes = {value.dtype for value in (*model.graph.inputs, *model.graph.initializers.values())}
    own = "bf16" if ir.DataType.BFLOAT16 in dtypes else "fp16" if ir.DataType.FLOAT16 in dtypes else "fp32"
    return max(TOLERANCES[own], TOLERANCES[precision or own])


def random_inputs(model: ir.Model, profile: Profile) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    arrays = {}
    for value in model.graph.inputs:
        if value.name is None or value.is_initializer():
            continue
        if value.dtype is None or value.shape is None:
            raise Error(f"input {value.name!r} has no type or no shape")
        usual = profile[value.name].opt if value.name in profile else value.shape.numpy()
        if value.shape.is_static() and tuple(usual) != value.shape.numpy():
            arrays[value.name] = np.array(usual, value.dtype.numpy()).reshape(value.shape.numpy())
        else:
            arrays[value.name] = random_array(random, list(usual), int(value.dtype))
    return arrays


def compare_outputs(found: Mapping[str, np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> Finding:
    errors = {name: relative_error(array, wanted) for (name, array), wanted in zip(found.items(), expected, strict=True)}
    worst = max(errors, key=errors.__getitem__)
    detail = f"output {worst!r} has a relative error of {errors[worst]:.1e}; the tolerance is {tolerance:g}"
    return Finding("engine", CHECK, "passed" if errors[worst] <= tolerance else "failed", detail)
