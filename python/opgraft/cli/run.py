"""`opgraft run`: runs an ONNX model or a TensorRT engine on .npy or .npz inputs."""

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opgraft._core import Error
from opgraft.base.paths import atomic_write, existing_file
from opgraft.base.text import table
from opgraft.cli.common import Result, add_library_option, is_engine_file, load_libraries
from opgraft.cli.inputs import INPUT_HELP
from opgraft.graph.files import load_model
from opgraft.graph.model_inputs import input_types, read_inputs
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
        inputs = read_inputs(words, input_types(load_model(args.model)))
        session = ort.session(args.model, libraries, options=ort.quiet_options())
        arrays = ort.run(session, inputs)
        runtime, names = ort.describe(session), [each.name for each in session.get_outputs()]

    outputs = dict(zip(names, map(np.asarray, arrays), strict=True))
    if args.output:
        _save(args.output, outputs)
    rows = [
        (name, array.dtype.name, list(array.shape), _extremes(array))
        for name, array in outputs.items()
    ]
    data = {
        "runtime": runtime,
        "outputs": [dict(zip(("name", "dtype", "shape"), row[:3], strict=True)) for row in rows],
    }
    return Result(data, f"{runtime}\n{table(rows, ['output', 'type', 'shape', 'values'])}")


def _extremes(array: np.ndarray) -> str:
    has_numbers = array.size > 0 and array.dtype.kind not in "OSUc"
    return f"{float(array.min()):.4g} to {float(array.max()):.4g}" if has_numbers else ""


def _save(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise Error(f"the model has {len(outputs)} outputs, so the output file must be a .npz")
    with atomic_write(path) as draft:
        if path.suffix == ".npy":
            np.save(draft, next(iter(outputs.values())))
            return
        # np.savez takes names as keywords, so it fails on an output called "file".
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
