import argparse
import dataclasses
import statistics
from typing import Any

from opgraft._core import Error
from opgraft.cli.common import Result, table

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("only", nargs="*", metavar="OP", help="an op, or any part of a case's name")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="by default a GPU if there is one")
    parser.add_argument("--dtype", choices=_DTYPES, help="by default fp16 on a GPU and fp32 on the CPU")
    parser.add_argument("--threads", type=int, help="on the CPU")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--off-by-one", action="store_true", help="add 1 to each spatial extent")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out of the peers")
    parser.add_argument("--toolkit", action="store_true", help="time calls, builds and cache hits instead")


def run(args: argparse.Namespace) -> Result:
    import torch

    from opgraft.bench.compare import Setting, describe_device, measure, select_cases
    from opgraft.bench.toolkit import measure_toolkit

    if args.toolkit:
        figures = measure_toolkit()
        return Result(figures, table((name, f"{value:.3g}") for name, value in figures.items()))

    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise Error("--device cuda needs a GPU, and there is none")
    if args.threads is not None:
        if args.threads < 1:
            raise Error(f"--threads must be at least 1, got {args.threads}")
        torch.set_num_threads(args.threads)
    dtype = args.dtype or ("fp16" if device == "cuda" else "fp32")
    setting = Setting(device, getattr(torch, _DTYPES[dtype]), args.channels_last, int(args.off_by_one), not args.no_compile)
    rows = [measure(case, setting) for case in select_cases(args.only, device)]

    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    cells: list[list[Any]] = [
        [row.case, *(f"{time:.1f}" if time else "-" for time in (row.ours, row.copy, *map(row.peers.get, peers)))]
        + [f"{row.speedup:.2f}", f"{row.ours / row.copy:.2f}", f"{row.error:.0e}" if row.is_right else f"WRONG {row.error:.0e}"]
        for row in rows
    ]
    mean = statistics.geometric_mean(row.speedup for row in rows)
    heading = f"{describe_device(device)}, {dtype}, {'channels-last' if args.channels_last else 'contiguous'}"
    text = table(cells, ["case", "opgraft", "copy", *peers, "best peer / ours", "ours / copy", "error"])
    return Result(
        {"setting": heading, "unit": "microseconds", "cases": [dataclasses.asdict(row) for row in rows]},
        f"{heading}; microseconds\n{text}\nBest peer / ours, geometric mean: {mean:.2f}",
        not all(row.is_right for row in rows),
    )
