"""Chooses the fields and the inputs that a plugin is checked with."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opgraft import _core
from opgraft._core import Error
from opgraft.base.array_files import load_array
from opgraft.base.library import Library, load
from opgraft.base.op import Op
from opgraft.graph.nodes import TENSORRT8_TYPES, node_form
from opgraft.graph.tensorrt.plugins8 import plugin_signature
from opgraft.runtimes.fields import FIELD_TYPES, make_field, make_fields
from opgraft.tools.input_generation import DTYPE_NUMBERS, find_example, random_array

Call = list[np.ndarray]

# Inputs and fields that are known to work for third-party plugins.
_KNOWN_PLUGINS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "ROIAlign_TRT": (
        ["float32:2x3x8x8..3x3x11x13", "float32:2x4..5x4", "int32:2..5"],
        {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 4.0},
    )
}
_DEFAULT_INPUTS = ["float32:2x8x4x6..3x8x7x9"]


class NotCheckable(Exception):
    """The plugin cannot run with these inputs and fields, which is not a defect in it."""


def make_subject(
    library: str,
    interface: _core.Interface,
    name: str,
    version: str,
    inputs: Sequence[str],
    fields: Mapping[str, Any],
) -> _core.Subject:
    creator = _core.find_creator(library, name, version, interface)
    declared = {field.name: field.type for field in creator.declared_fields}
    fields = {key: value for key, value in fields.items() if key in declared}
    try:
        ours = load(library)
    except Error:
        pass
    else:
        return _own_subject(creator, interface, ours, name, int(version), inputs, fields)

    known_inputs, known_fields = _KNOWN_PLUGINS.get(name, (_DEFAULT_INPUTS, {}))
    dtypes = {number: dtype for dtype, number in FIELD_TYPES.items()}
    # If no field had a value, the checks could not notice that one is lost.
    given = {**known_fields, **fields} or {
        key: 2 for key, kind in declared.items() if kind in dtypes
    }
    made = [
        make_field(
            key, value if isinstance(value, str) else np.array(value, dtypes.get(declared[key]))
        )
        for key, value in given.items()
    ]
    subject = _subject(creator, made, _calls(inputs or known_inputs))
    if not _core.cuda_available() or not (inputs or name in _KNOWN_PLUGINS):
        try:
            subject.try_building()
        except Error as error:
            if "is no IPluginV2DynamicExt" in str(error):
                raise NotCheckable(str(error)) from error
            hints = [] if inputs or name in _KNOWN_PLUGINS else ["give its --input and --field"]
            hints += [] if _core.cuda_available() else ["it may need a GPU"]
            raise NotCheckable(f"{error}; {', or '.join(hints)}") from error
    return subject


def _own_subject(
    creator: _core.Creator,
    interface: _core.Interface,
    library: Library,
    name: str,
    version: int,
    inputs: Sequence[str],
    fields: Mapping[str, Any],
) -> _core.Subject:
    op = next(op for op in library if (op.name.qualified, op.name.version) == (name, version))
    if "cuda" not in op.schema.devices:
        raise NotCheckable("it has no CUDA kernel, or its library was built without nvcc")
    calls = _calls(inputs)
    try:
        if not inputs:
            example = find_example(op, fields)
            calls = [example.arrays(example.small), example.arrays(example.large)]
            fields = example.attributes
        dtypes = [int(ir.DataType.from_numpy(x.dtype)) for x in calls[0]]
        form = node_form(op, dtypes, fields)
        if interface == _core.Interface.v2:
            types = plugin_signature(op, _core.Node(op.schema, dict(fields)), dtypes)
            attributes = {**form.attributes, TENSORRT8_TYPES: types}
            calls = [_for_tensorrt8(op, call, types) for call in calls]
            return _subject(creator, make_fields(creator, attributes), calls)
    except Error as error:
        raise NotCheckable(f"{error}; give its --input and --field") from error
    sizes = [index for index, argument in enumerate(op.schema.inputs) if argument.is_size]
    return _subject(creator, make_fields(creator, form.attributes), calls, sizes)


def _for_tensorrt8(op: Op, call: Call, types: Sequence[int]) -> Call:
    """Encodes the arrays as opgraft.graph.tensorrt.plugins8 passes them to a plugin."""
    arrays = []
    for index, (array, dtype) in enumerate(zip(call, types, strict=False)):
        if op.is_size_input(index):
            arrays.append(np.empty([0, *array.tolist()], np.float32))
        elif dtype == ir.DataType.INT64:
            arrays.append(np.ascontiguousarray(array[..., None]).view(np.int32))
        else:
            arrays.append(array.astype(ir.DataType(dtype).numpy()))
    return arrays


def _calls(inputs: Sequence[str]) -> list[Call]:
    """Makes a small and a large call, from "float32:2x8..4x8" or a .npy file for each input."""
    random = np.random.default_rng(0)
    calls: list[Call] = [[], []]
    for text in inputs:
        match = re.fullmatch(r"(\w+):((?:\d+x)*\d+|)(?:\.\.((?:\d+x)*\d+))?", text)
        if text.endswith(".npy"):
            arrays = [load_array(text)] * 2
        elif match and match[1] in DTYPE_NUMBERS:
            shapes = [
                [int(n) for n in shape.split("x") if n]
                for shape in (match[2], match[3] or match[2])
            ]
            arrays = [random_array(random, shape, DTYPE_NUMBERS[match[1]]) for shape in shapes]
        else:
            raise Error(
                "an input must look like float32:2x8 or float32:2x8..4x8, or be a .npy file, "
                f"got {text!r}"
            )
        for call, array in zip(calls, arrays, strict=True):
            call.append(array)
    return calls


def _extents(call: Call, sizes: Sequence[int]) -> list[list[int]]:
    return [
        array.tolist() if index in sizes else list(array.shape) for index, array in enumerate(call)
    ]


def _subject(
    creator: _core.Creator, fields: list[_core.Field], calls: list[Call], sizes: Sequence[int] = ()
) -> _core.Subject:
    samples = [
        (
            _extents(call, sizes),
            [array.tobytes() for index, array in enumerate(call) if index not in sizes],
        )
        for call in calls
    ]
    (small, _), (large, _) = samples
    profile = [
        _core.HostInput(
            int(ir.DataType.from_numpy(array.dtype)), low, high, high, False, index in sizes
        )
        for index, (array, low, high) in enumerate(zip(calls[0], small, large, strict=True))
    ]
    return _core.Subject(creator, fields, profile, samples)
