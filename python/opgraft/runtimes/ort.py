"""ONNX Runtime sessions with the ops registered."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from opgraft import _core
from opgraft._core import Error
from opgraft.library import load
from opgraft.op import loaded_ops
from opgraft.paths import StrPath, existing_file

_ORT_ERRORS = tuple(
    kind for kind in vars(ort_state).values() if isinstance(kind, type) and issubclass(kind, Exception)
)


def session(
    path: StrPath,
    libraries: Sequence[StrPath] = (),
    *,
    providers: Sequence[Any] | None = None,
    options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """A session that has the bundled ops, those of `libraries`, and all others loaded so far.

    By default it uses the CUDA provider if there is one, and the CPU. `options` serve one session.
    """
    file = existing_file(path)
    for library in [libraries] if isinstance(libraries, str | os.PathLike) else libraries:
        load(library)
    if providers is None:
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        providers = ["CUDAExecutionProvider"] * (has_cuda and _core.cuda_available())
        providers = [*providers, "CPUExecutionProvider"]
    options = options or onnxruntime.SessionOptions()
    _core.choose_session_ops([op.schema for op in loaded_ops()])
    with explained_errors():
        options.register_custom_ops_library(_core.__file__)
        return onnxruntime.InferenceSession(file, options, providers=providers)


@contextlib.contextmanager
def explained_errors() -> Iterator[None]:
    try:
        yield
    except _ORT_ERRORS as error:
        raise Error(str(error).strip()) from error


def run(model: onnxruntime.InferenceSession, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """As `model.run(None, inputs)`, but it also takes and gives bfloat16."""
    arrays = {name: np.require(array, requirements="C") for name, array in inputs.items()}
    with explained_errors():
        if not any("bfloat16" in each.type for each in (*model.get_inputs(), *model.get_outputs())):
            return list(model.run(None, arrays))
        values = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(ir.DataType.from_numpy(array.dtype)))
            for name, array in arrays.items()
        }
        return [_to_numpy(value) for value in model.run_with_ort_values(None, values)]


def _to_numpy(value: onnxruntime.OrtValue) -> np.ndarray:
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def describe(model: onnxruntime.InferenceSession) -> str:
    provider = model.get_providers()[0].removesuffix("ExecutionProvider")
    return f"ONNX Runtime {onnxruntime.__version__} ({provider})"
