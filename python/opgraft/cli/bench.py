"""`opgraft bench`: times ops beside their peers, or a model before and after grafting."""

import argparse
import dataclasses
import logging
import math
from pathlib import Path
from typing import TYPE_CHECKING

import wrapt

from opgraft._core import Error
from opgraft.base.library import is_code
from opgraft.base.text import printable, table
from opgraft.cli.common import (
    Result,
    add_library_option,
    add_ops_option,
    add_precision_options,
    load_libraries,
)
from opgraft.cli.graft import describe
from opgraft.cli.inputs import add_input_options, model_inputs
from opgraft.graph.files import load_model
from opgraft.graph.model_inputs import describe_arrays
from opgraft.runtimes.trt.build import BuildOptions
from opgraft.tools.bench.model import compare_grafting, default_target
from opgraft.tools.bench.tables import layer_table

if TYPE_CHECKING:
    from opgraft.cli import bench_ops
else:
    bench_ops = wrapt.lazy_import("opgraft.cli.bench_ops")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "only", nargs="*", metavar="OP|LIB|MODEL",
        help="an op or a part of a case's name; your ops' library, source or .py; or an ONNX file",
    )  # fmt: skip
    parser.add_argument("--threads", type=int, help="the number of CPU threads")
    add_library_option(parser)
    add_input_options(parser)

    ops = parser.add_argument_group("for ops")
    ops.add_argument("--device", choices=("cpu", "cuda"), help="by default a GPU if there is one")
    ops.add_argument(
        "--dtype", choices=("fp32", "fp16", "bf16"), help="by default fp16 on a GPU, else fp32"
    )
    ops.add_argument(
        "--attribute", action="append", default=[], metavar="NAME=VALUE", help="for your own op"
    )
    ops.add_argument("--jobs", type=int, help="the processes that prepare peers; by default 1")
    for flag, text in {
        "--channels-last": "lay the first input out channels-last",
        "--off-by-one": "add 1 to each spatial extent",
        "--between-convolutions": "time each case with a 3x3 convolution before and after it",
        "--no-compile": "leave torch.compile out of the peers",
        "--no-runtimes": "leave TensorRT and ONNX Runtime out of the peers",
        "--toolkit": "time calls, builds and cache hits instead",
    }.items():
        ops.add_argument(flag, action="store_true", help=text)

    sweep = parser.add_argument_group("for a sweep")
    sweep.add_argument(
        "--sweep", action="store_true", help="draw the cases; OP/NUMBER runs one of them alone"
    )
    sweep.add_argument("--cases", type=int, help="how many to draw; by default 300")
    sweep.add_argument("--seed", type=int, help="by default 0")

    model = parser.add_argument_group("for a model")
    add_ops_option(model)
    add_precision_options(model)


def run(args: argparse.Namespace) -> Result:
    for name in ("threads", "cases", "jobs"):
        if (count := getattr(args, name)) is not None and count < 1:
            raise Error(f"--{name} must be at least 1, got {count}")
    if not args.sweep and (args.cases, args.seed) != (None, None):
        raise Error("--cases and --seed go with --sweep")
    if args.sweep or not any(map(_is_model, args.only)):
        if args.precision:
            raise Error(f"--{args.precision} is for a model; ops take --dtype {args.precision}")
        if args.ops:
            _warn(f"--ops is for a model; to time ops, run `opgraft bench {args.ops[0]}`")
        return bench_ops.run(args)
    for_ops = "dtype device channels_last off_by_one between_convolutions attribute jobs"
    flags = [f"--{name.replace('_', '-')}" for name in for_ops.split() if getattr(args, name)]
    if extra := [*args.only[1:], *flags]:
        raise Error(
            "a model is timed alone and as it is, on the runtime that is present: "
            f"leave out {extra[0]}"
        )
    if args.toolkit:
        _warn("--toolkit does nothing for a model: leave out --toolkit")
    load_libraries(args)
    return _bench_model(args, Path(args.only[0]))


def _warn(message: str) -> None:
    logging.getLogger("opgraft").warning("opgraft: %s", printable(message))


def _is_model(word: str) -> bool:
    return word.lower().endswith(".onnx") or (Path(word).is_file() and not is_code(Path(word)))


def _bench_model(args: argparse.Namespace, path: Path) -> Result:
    if args.precision and default_target() != "tensorrt":
        raise Error(f"--{args.precision} takes effect on TensorRT only, which does not run here")
    model = load_model(path)
    feeds = model_inputs(args, model)
    options = BuildOptions(embed=False, precision=args.precision)
    found = compare_grafting(path, model, feeds, args.ops, args.threads, options)
    before, after = found.before.milliseconds, found.after.milliseconds
    rows = [("before", f"{before:.3f} ms" if before else f"does not run: {found.before.problem}")]
    rows.append(("after", f"{after:.3f} ms"))
    if before and after:
        rows.append(("speed-up", f"{before / after:.2f}"))
    if found.error is not None:
        rows.append(("relative error", f"{found.error:.1e}"))
    is_wrong = found.difference is not None and found.difference.status == "failed"
    if found.difference is not None:
        rows.append(("WRONG" if is_wrong else "note", found.difference.detail))
    heading = printable(f"{found.after.runtime}, on {describe_arrays(feeds)}")
    parts = [describe(found.decisions) or "There is nothing to graft."]
    for name, timing in (("layers before", found.before), ("layers after", found.after)):
        parts += [layer_table(name, timing.layers)] if timing.layers else []
    data = {**dataclasses.asdict(found), "error": "inf" if found.error == math.inf else found.error}
    return Result(data, "\n\n".join([*parts, f"{heading}\n{table(rows)}"]), is_wrong)
