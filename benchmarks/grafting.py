"""Times small models stock and grafted on one target, to check graft's defaults."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from grafting_models import WORKLOADS, Workload

import opgraft
from opgraft.graph.files import load_model, save_model
from opgraft.graph.graft import graft_model
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions
from opgraft.tools.bench.model import time_model

# The default choice, and then every op that could be taken.
CHOICES = (None, ["interpolate", "grid_sample", "roi_align", "nms", "multiclass_nms"])
_TURNS = 9


def in_turns(calls: Sequence[Callable[[], object]], args: argparse.Namespace) -> list[float]:
    """Returns the median milliseconds of each call. One thread is timed by its own clock."""
    is_cuda = args.device == "cuda"
    clock = time.thread_time if args.threads == 1 and not is_cuda else time.perf_counter
    repeats, times = 10 if is_cuda else 1, [list[float]() for _ in calls]
    for _ in range(_TURNS):
        for call, each in zip(calls, times, strict=True):
            start = clock()
            for _ in range(repeats):
                call()
            if is_cuda:
                torch.cuda.synchronize()
            each.append((clock() - start) * 1e3 / repeats)
    return [statistics.median(each[2:]) for each in times]


@torch.no_grad()
def in_pytorch(workload: Workload, args: argparse.Namespace) -> list[float]:
    model, inputs = workload[0].to(args.device), [x.to(args.device) for x in workload[1]]
    choices = [x and [name for name in x if name != "multiclass_nms"] for x in CHOICES]
    models = [model, *(opgraft.graft(model, inputs, ops=ops) for ops in choices)]
    return in_turns([functools.partial(each, *inputs) for each in models], args)


def in_runtime(workload: Workload, args: argparse.Namespace, folder: Path) -> list[float]:
    feeds = {f"input{index}": x.numpy() for index, x in enumerate(workload[1])}
    paths = [folder / f"{name}.onnx" for name in ("stock", "default", "all")]
    torch.onnx.export(*workload, paths[0], input_names=list(feeds), opset_version=17, dynamo=False)
    for ops, path in zip(CHOICES, paths[1:], strict=True):
        save_model(graft_model(load_model(paths[0]), args.target, ops)[0], path)
    if args.device == "cuda":
        timed = functools.partial(time_model, options=BuildOptions(embed=False, precision="fp16"))
        return [timed(x, feeds, args.target, seconds=0.1)[0].milliseconds or 0 for x in paths]
    sessions = [_cpu_session(path, args.threads) for path in paths]
    return in_turns([functools.partial(each.run, None, feeds) for each in sessions], args)


def _cpu_session(path: Path, threads: int) -> Any:
    options = ort.quiet_options()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.session(path, providers=["CPUExecutionProvider"], options=options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("pytorch", "onnxruntime", "tensorrt"))
    parser.add_argument("words", nargs="*", help="only the models with one of these in their name")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    args.device = "cuda" if args.target == "tensorrt" else args.device
    torch.set_num_threads(args.threads)
    print("| model | stock, ms | speed-up by default | with every op |\n|---|--:|--:|--:|")
    for name, make in WORKLOADS.items():
        if args.words and not any(word in name for word in args.words):
            continue
        torch.manual_seed(0)
        (workload := make())[0].eval()
        with tempfile.TemporaryDirectory() as folder:
            if args.target == "pytorch":
                stock, default, every = in_pytorch(workload, args)
            else:
                stock, default, every = in_runtime(workload, args, Path(folder))
        print(f"| {name} | {stock:.3g} | {stock / default:.2f} | {stock / every:.2f} |", flush=True)


if __name__ == "__main__":
    main()
