import argparse
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.array_files import load_array, load_arrays
from opgraft.cli.common import Result, add_library_option, table
from opgraft.graph.files import load_model
from opgraft.paths import existing_file, written_whole
from opgraft.runtimes import ort
from opgraft.runtimes.trt.engine import Engine

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="ONNX, or a .engine, .plan or .trt file")
    explanation = "NAME=FILE.npy, FILE.npy for the next input, or FILE.npz with arrays by name"
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=explanation)
    parser.add_argument("-i", "--input", action="append", default=[], help="the same")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="a .npz file, or .npy for one output")
    parser.add_argument("--trusted", action="store_true", help="let an engine run the code embedded in it")
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    words = [*args.inputs, *args.input]
    if args.model.suffix.lower() in _ENGINE_SUFFIXES:
        engine = Engine(existing_file(args.model).read_bytes(), args.library, args.trusted)
        arrays = engine.run_arrays(_gather(words, {port.name: port.dtype for port in engine.inputs}))
        runtime, names = str(engine.flavour), [port.name for port in engine.outputs]
    else:
        values = [value for value in load_model(args.model).graph.inputs if not value.is_initializer()]
        inputs = _gather(words, {value.name or "": value.dtype for value in values})
        session = ort.session(args.model, args.library, options=ort.quiet_options())
        arrays = ort.run(session, inputs)
        runtime, names = ort.describe(session), [each.name for each in session.get_outputs()]

    outputs = dict(zip(names, map(np.asarray, arrays), strict=True))
    if args.output:
        _save(args.output, outputs)
    rows = [(name, array.dtype.name, list(array.shape), _extremes(array)) for name, array in outputs.items()]
    data = {"runtime": runtime, "outputs": [dict(zip(("name", "dtype", "shape"), row[:3], strict=True)) for row in rows]}
    return Result(data, f"{runtime}\n{table(rows, ['output', 'type', 'shape', 'values'])}")


def _extremes(array: np.ndarray) -> str:
    has_numbers = array.size > 0 and array.dtype.kind not in "OSUc"
    return f"{float(array.min()):.4g} to {float(array.max()):.4g}" if has_numbers else ""


def _gather(words: Sequence[str], wanted: Mapping[str, ir.DataType | None]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}
    unnamed = []
    for word in words:
        name, _, file = word.partition("=")
        if file and not Path(word).exists():
            arrays[name] = load_array(file)
        elif isinstance(loaded := load_arrays(word), np.ndarray):
            unnamed.append(loaded)
        elif all(key.startswith("arr_") and key not in wanted for key in loaded):
            unnamed += loaded.values()
        else:
            arrays |= loaded
    open_names = [name for name in wanted if name not in arrays]
    if len(unnamed) != len(open_names) or not arrays.keys() <= wanted.keys():
        given = [*map(repr, arrays), *["one without a name"] * len(unnamed)]
        raise Error(f"the model takes {', '.join(map(repr, wanted))}, got {', '.join(given) or 'nothing'}")
    arrays |= zip(open_names, unnamed, strict=True)
    return {name: _converted(name, arrays[name], dtype) for name, dtype in wanted.items()}


def _converted(name: str, array: np.ndarray, dtype: ir.DataType | None) -> np.ndarray:
    """NumPy's default widths serve for narrower inputs, as long as no value is lost beyond rounding."""
    if dtype is None or dtype == ir.DataType.STRING or array.dtype == dtype.numpy():
        return array
    if array.dtype.kind in "biufV":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy())
        if dtype.is_floating_point() and array.dtype.kind in "fV":
            if np.array_equal(np.isfinite(converted), np.isfinite(array)):
                return converted
        elif np.array_equal(converted, array):
            return converted
    raise Error(f"input {name!r} must fit {dtype.numpy().name}, got values of {array.dtype.name} that do not")


def _save(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    if path.suffix == ".npy" and len(outputs) != 1:
        raise Error(f"the model has {len(outputs)} outputs, so the output file must be a .npz")
    with written_whole(path) as draft:
        if path.suffix == ".npy":
            np.save(draft, *outputs.values())
            return
        # np.savez takes names as keywords, so it fails on an output called "file".
        with zipfile.ZipFile(draft, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
