"""The part of `opgraft bench` that times ops. Unlike the rest, it needs PyTorch."""

import argparse
import dataclasses
from pathlib import Path

import torch
from tqdm import tqdm

from opgraft._core import Error
from opgraft.base.library import is_code, load_or_run
from opgraft.base.op import Op
from opgraft.base.text import table
from opgraft.bundled.common.case import Case
from opgraft.bundled.common.op import BundledOp
from opgraft.cli.common import Result, load_libraries, name_and_value
from opgraft.runtimes.trt.profile import parse_shapes
from opgraft.tools.bench import compare, sweep_report
from opgraft.tools.bench.own_op import own_case, signature_in
from opgraft.tools.bench.row import DTYPES, Row, Setting
from opgraft.tools.bench.surroundings import takes_images
from opgraft.tools.bench.sweep import select_draws
from opgraft.tools.bench.tables import case_table
from opgraft.tools.bench.timing import SECONDS_PER_FIGURE
from opgraft.tools.bench.toolkit import measure_toolkit
from opgraft.tools.bench.workers import measure_all

_SWEEP_CASES = 300
_SWEEP_SECONDS_PER_FIGURE = 0.01


def run(args: argparse.Namespace) -> Result:
    if args.toolkit and not args.sweep:
        figures = measure_toolkit()
        return Result(figures, table((name, f"{value:.3g}") for name, value in figures.items()))

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise Error("--device cuda needs a GPU, and there is none")
    if args.threads is not None:
        torch.set_num_threads(args.threads)
    own_ops = [] if args.sweep else _own_ops(args)
    dtype = args.dtype or _default_dtype(device, own_ops)
    setting = Setting(
        device,
        DTYPES[dtype],
        args.channels_last,
        int(args.off_by_one),
        not args.no_compile,
        not args.no_runtimes,
        args.between_convolutions,
    )
    if args.sweep:
        return _sweep(args, setting)

    if own_ops and args.jobs:
        raise Error("--jobs is for the bundled ops, and for --sweep")
    cases = _cases(args, own_ops, setting)
    rows = _in_processes(cases, setting, args.jobs) if args.jobs else _one_by_one(cases, setting)
    layout = "channels-last" if args.channels_last else "contiguous"
    surroundings = ", between convolutions" * args.between_convolutions
    heading = f"{compare.describe_device(device)}, {dtype}, {layout}{surroundings}"
    return Result(
        {"setting": heading, "unit": "microseconds", "cases": list(map(dataclasses.asdict, rows))},
        f"{heading}; microseconds\n{case_table(rows)}",
        not all(row.is_right for row in rows),
    )


def _one_by_one(cases: list[Case], setting: Setting) -> list[Row]:
    rows = []
    # A peer may compile for minutes, so a progress bar names the current case.
    with tqdm(cases, leave=False, disable=None) as progress:
        for case in progress:
            progress.set_description(compare.title(case))
            rows.append(compare.measure(case, setting))
    return rows


def _in_processes(cases: list[Case], setting: Setting, jobs: int) -> list[Row]:
    listed = [compare.Listed(compare.title(case)) for case in cases]
    finished = measure_all(listed, setting, jobs, SECONDS_PER_FIGURE)
    rows = dict(iter(tqdm(finished, total=len(listed), leave=False, disable=None)))
    return [rows[each] for each in listed]


def _default_dtype(device: str, ops: list[Op]) -> str:
    names = ["fp16" if device == "cuda" else "fp32", *DTYPES]
    return next((x for x in names if all(signature_in(op, DTYPES[x]) for op in ops)), names[0])


def _cases(args: argparse.Namespace, own_ops: list[Op], setting: Setting) -> list[Case]:
    given = dict(map(name_and_value, args.attribute)), parse_shapes(args.shapes), args.input
    cases = [own_case(op, setting.device, setting.dtype, *given) for op in own_ops]
    cases = cases or compare.select_cases(args.only, setting.device)
    if setting.between_convolutions:
        cases = [case for case in cases if takes_images(case, setting)]
        if not cases:
            raise Error("--between-convolutions needs an op that takes an image, channels-last too")
    return cases


def _own_ops(args: argparse.Namespace) -> list[Op]:
    """The ops of the files among the words, or those that the other words name."""
    files = [word for word in args.only if is_code(Path(word))]
    words = {word for word in args.only if word not in files}
    libraries = load_libraries(args) + load_or_run(files)
    known = [op for library in libraries for op in library if not isinstance(op, BundledOp)]
    ops = [op for op in known if {op.name.name, op.name.qualified} & words or (files and not words)]
    unknown = words - {name for op in ops for name in (op.name.name, op.name.qualified)}
    if (files and not ops) or (ops and unknown):
        wanted = f"no op {min(unknown)!r}" if unknown else "no op to time"
        names = ", ".join(op.name.name for op in known) or "none"
        raise Error(f"found {wanted} in these files; their own ops are: {names}")
    if not ops and (args.attribute or args.shapes or args.input):
        raise Error("--attribute, --shapes and --input are for a model or for an op of your own")
    if ops and args.off_by_one:
        raise Error("--off-by-one is for the bundled cases; give your op --shapes")
    if args.input and args.shapes:
        raise Error("--shapes is for random inputs, so it does not go with --input")
    return list(dict.fromkeys(ops))


def _sweep(args: argparse.Namespace, setting: Setting) -> Result:
    fixed = "dtype channels_last off_by_one between_convolutions attribute shapes input toolkit"
    if given := [name.replace("_", "-") for name in fixed.split() if getattr(args, name)]:
        raise Error(f"--sweep draws its own cases, so it does not go with --{given[0]}")
    draws = select_draws(args.only, args.cases or _SWEEP_CASES, seed := args.seed or 0)
    rows = {}
    for draw, row in measure_all(draws, setting, args.jobs or 1, _SWEEP_SECONDS_PER_FIGURE):
        rows[str(draw)] = row
        print(sweep_report.line(str(draw), row), flush=True)
    data, text = sweep_report.report(rows)
    heading = f"{compare.describe_device(setting.device)}, seed {seed}"
    return Result(
        {"setting": heading, "unit": "microseconds", "seed": seed, **data},
        f"{heading}; microseconds; * marks an inexact peer\n{text}",
        not all(row.is_right for row in rows.values()),
    )
