"""`opgraft bench`: times the bundled ops, or a model before and after grafting."""

import argparse
import dataclasses
import math
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

import wrapt
from tqdm import tqdm

from opgraft._core import Error
from opgraft.base.text import printable, table
from opgraft.cli.common import Result, add_library_option, add_ops_option, load_libraries
from opgraft.cli.graft import describe
from opgraft.cli.inputs import add_input_options, model_inputs
from opgraft.graph.files import load_model
from opgraft.graph.model_inputs import describe_arrays
from opgraft.runtimes.trt.compare import default_tolerance
from opgraft.tools.bench.model import compare_grafting

if TYPE_CHECKING:
    import torch

    from opgraft.tools.bench import compare, toolkit
else:
    torch = wrapt.lazy_import("torch")
    compare = wrapt.lazy_import("opgraft.tools.bench.compare")
    toolkit = wrapt.lazy_import("opgraft.tools.bench.toolkit")


_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only",
        nargs="*",
        metavar="OP|MODEL",
        help="an op, any part of a case's name, or an ONNX file",
    )
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="by default a GPU if there is one"
    )
    parser.add_argument(
        "--dtype", choices=_DTYPES, help="by default fp16 on a GPU and fp32 on the CPU"
    )
    parser.add_argument("--threads", type=int, help="the number of CPU threads")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--off-by-one", action="store_true", help="add 1 to each spatial extent")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave torch.compile out of the peers"
    )
    parser.add_argument(
        "--toolkit", action="store_true", help="time calls, builds and cache hits instead"
    )
    add_library_option(parser)
    add_ops_option(parser)
    add_input_options(parser)


def run(args: argparse.Namespace) -> Result:
    if args.threads is not None and args.threads < 1:
        raise Error(f"--threads must be at least 1, got {args.threads}")
    load_libraries(args)
    if not any(Path(word).is_file() or word.lower().endswith(".onnx") for word in args.only):
        return _bench_ops(args)
    if len(args.only) > 1 or args.dtype or args.device or args.channels_last or args.off_by_one:
        raise Error("a model is timed alone and as it is, on the runtime that is present")
    return _bench_model(args, Path(args.only[0]))


def _bench_model(args: argparse.Namespace, path: Path) -> Result:
    model = load_model(path)
    feeds = model_inputs(args, model)
    found = compare_grafting(path, model, feeds, args.ops, args.threads)
    before, after = found.before.milliseconds, found.after.milliseconds
    rows = [("before", f"{before:.3f} ms" if before else f"does not run: {found.before.problem}")]
    rows.append(("after", f"{after:.3f} ms"))
    if before and after:
        rows += [("speed-up", f"{before / after:.2f}"), ("relative error", f"{found.error:.1e}")]
    heading = printable(f"{found.after.runtime}, on {describe_arrays(feeds)}")
    lines = [describe(found.decisions) or "There is nothing to graft.", heading, table(rows)]
    is_wrong = (found.error or 0) > default_tolerance(model, None)
    data = {**dataclasses.asdict(found), "error": "inf" if found.error == math.inf else found.error}
    return Result(data, "\n".join(lines), is_wrong)


def _bench_ops(args: argparse.Namespace) -> Result:
    if args.toolkit:
        figures = toolkit.measure_toolkit()
        return Result(figures, table((name, f"{value:.3g}") for name, value in figures.items()))

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise Error("--device cuda needs a GPU, and there is none")
    if args.threads is not None:
        torch.set_num_threads(args.threads)
    dtype = args.dtype or ("fp16" if device == "cuda" else "fp32")
    setting = compare.Setting(
        device,
        getattr(torch, _DTYPES[dtype]),
        args.channels_last,
        int(args.off_by_one),
        not args.no_compile,
    )
    rows = []
    # A peer may compile for minutes, so a progress bar names the current case.
    with tqdm(compare.select_cases(args.only, device), leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(compare.title(case))
            rows.append(compare.measure(case, setting))

    columns = [
        {
            "opgraft": x.ours,
            "inside ONNX Runtime": x.ours_in_onnx_runtime,
            "copy": x.copy,
            **x.peers,
        }
        for x in rows
    ]
    names = list(dict.fromkeys(name for each in columns for name in each if each[name]))
    cells = []
    for row, each in zip(rows, columns, strict=True):
        times = [f"{time:.1f}" if time else "-" for time in map(each.get, names)]
        ratios = [f"{row.speedup:.2f}", f"{row.ours / row.copy:.2f}"]
        cells.append(
            [row.case, *times, *ratios, f"{'' if row.is_right else 'WRONG '}{row.error:.0e}"]
        )
    mean = statistics.geometric_mean(row.speedup for row in rows)
    layout = "channels-last" if args.channels_last else "contiguous"
    heading = f"{compare.describe_device(device)}, {dtype}, {layout}"
    text = table(cells, ["case", *names, "best peer / ours", "ours / copy", "error"])
    return Result(
        {
            "setting": heading,
            "unit": "microseconds",
            "cases": [dataclasses.asdict(row) for row in rows],
        },
        f"{heading}; microseconds\n{text}\nBest peer / ours, geometric mean: {mean:.2f}",
        not all(row.is_right for row in rows),
    )
