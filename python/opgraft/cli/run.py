"""`opgraft run`: runs an ONNX model or a TensorRT engine on .npy or .npz inputs."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from opgraft._core import Error
from opgraft.base.array_files import save_arrays
from opgraft.base.paths import existing_file
from opgraft.base.text import table
from opgraft.cli.common import Result, add_library_option, is_engine_file, load_libraries
from opgraft.cli.inputs import INPUT_HELP
from opgraft.graph.files import load_model
from opgraft.graph.model_inputs import default_input_types, input_types, read_inputs
from opgraft.runtimes import ort
from opgraft.runtimes.trt.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="ONNX, or a .engine, .plan or .trt file"
    )
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=INPUT_HELP)
    parser.add_argument(
        "-i", "--input", action="append", default=[], help="another way to give an INPUT"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT", help="a .npz file, or .npy for one output"
    )
    parser.add_argument(
        "--trusted", action="store_true", help="let an engine run the code embedded in it"
    )
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    words = [*args.inputs, *args.input]
    libraries = load_libraries(args)
    if is_engine_file(args.model):
        engine = Engine(existing_file(args.model).read_bytes(), libraries, args.trusted)
        arrays = engine.run_arrays(
            read_inputs(words, {port.name: port.dtype for port in engine.inputs})
        )
        runtime, names = str(engine.flavour), [port.name for port in engine.outputs]
    else:
        model = load_model(args.model)
        inputs = read_inputs(words, input_types(model), default_input_types(model))
        del model  # ONNX Runtime loads its own copy of the weights.
        session = ort.session(args.model, libraries, options=ort.quiet_options())
        arrays = ort.run(session, inputs)
        runtime, names = ort.describe(session), [each.name for each in session.get_outputs()]

    outputs: dict[str, np.ndarray] = {}
    for output, value in dict(zip(names, arrays, strict=True)).items():
        for name, array in _as_arrays(output, value):
            if outputs.setdefault(name, array) is not array:
                raise Error(f"{name!r} names both an output and a part of another output")
    if args.output:
        save_arrays(args.output, outputs)
    rows = [
        (name, array.dtype.name, list(array.shape), _extremes(array))
        for name, array in outputs.items()
    ]
    data = {
        "runtime": runtime,
        "outputs": [dict(zip(("name", "dtype", "shape"), row[:3], strict=True)) for row in rows],
    }
    return Result(data, f"{runtime}\n{table(rows, ['output', 'type', 'shape', 'values'])}")


def _as_arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Splits an output into named arrays. A sequence of tensors of one shape is stacked."""
    if isinstance(value, dict):
        yield f"{name}.keys", np.array([*value])
        yield f"{name}.values", np.array([*value.values()])
    elif isinstance(value, list) and (
        any(isinstance(item, dict) for item in value) or len(set(map(np.shape, value))) > 1
    ):
        for index, item in enumerate(value):
            yield from _as_arrays(f"{name}.{index}", item)
    elif value is not None:  # None is an optional output without a value.
        yield name, np.asarray(value)


def _extremes(array: np.ndarray) -> str:
    has_numbers = array.size > 0 and array.dtype.kind not in "OSUc"
    return f"{float(array.min()):.4g} to {float(array.max()):.4g}" if has_numbers else ""
