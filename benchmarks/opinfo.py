"""Counts the operators of PyTorch's OpInfo database that reach ONNX Runtime with the right result.

    python benchmarks/opinfo.py results.jsonl [--every N]

Each operator gets one fp32 sample, and goes through `torch.onnx.export` and through
`opgraft.compile(..., "onnxruntime", fallback=True)`. Operators that the file has are skipped, so
an interrupted run can be resumed.
"""

import argparse
import collections
import gc
import json
import logging
import multiprocessing
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import onnxruntime
import opgraft
from opgraft.base.text import error_summary, table
from opgraft.pytorch.exporter_registry import registry_reused

RTOL, ATOL = 1e-3, 1e-4
TIMEOUT = 600  # Seconds for one operator.
EXPORTERS = ("torch.onnx.export", "opgraft")
OUTCOMES = ("right", "refused", "wrong", "crashed")


class Sample(torch.nn.Module):
    """An operator's first sample that has several elements, as a function of its tensors."""

    def __init__(self, info: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", torch.float32))
        large = (x for x in samples if torch.is_tensor(x.input) and x.input.numel() > 1)
        sample = next(large, samples[0])
        arguments = ((sample.input, *sample.args), sample.kwargs)
        self.leaves, self.structure = pytree.tree_flatten(arguments)
        self.tensors = tuple(x.detach().clone() for x in self.leaves if torch.is_tensor(x))
        self.leaves = [Ellipsis if torch.is_tensor(x) else [x] for x in self.leaves]
        self.operator = info.op
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        copies = (x.clone() for x in tensors)
        leaves = [next(copies) if x is Ellipsis else x[0] for x in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = [x for x in pytree.tree_leaves(self.operator(*args, **kwargs)) if x is not None]
        return [
            torch.view_as_real(x.resolve_conj()) if torch.is_tensor(x) and x.is_complex() else x
            for x in results
        ]


def plain(sample: Sample, program: Any) -> tuple[Any, list[str]]:
    with registry_reused():  # It only saves time.
        exported: Any = torch.onnx.export(program, opset_version=20, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    inputs = zip(session.get_inputs(), sample.tensors, strict=True)
    return session.run(None, {x.name: tensor.numpy() for x, tensor in inputs}), []


def ours(sample: Sample, _: Any) -> tuple[Any, list[str]]:
    compiled = opgraft.compile(sample, sample.tensors, "onnxruntime", fallback=True)
    return compiled(*sample.tensors), sorted({each.means for each in compiled.removals})


def judge(run: Callable[[], Any], expected: Any, has_fixed_values: bool) -> dict[str, Any]:
    try:
        found, means = run()
    except Exception as error:
        return {"outcome": "refused", "why": f"{type(error).__name__}: {error_summary(error)}"}
    try:
        found, expected = (list(map(torch.as_tensor, each)) for each in (found, expected))
        if not has_fixed_values:
            found, expected = (list(map(torch.zeros_like, each)) for each in (found, expected))
        torch.testing.assert_close(found, expected, rtol=RTOL, atol=ATOL, equal_nan=True)
    except AssertionError as error:
        return {"outcome": "wrong", "means": means, "why": " ".join(str(error).split())[:300]}
    return {"outcome": "right", "means": means}


def measure(info: Any, send: Callable[[Any], None]) -> None:
    """Sends each result as it comes, since the next step may end the process."""
    sample = Sample(info)
    program = torch.export.export(sample, sample.tensors)
    expected = sample(*sample.tensors)
    # Of random and of uninitialised results, only the shapes and the types are compared.
    first, second = (program.module()(*sample.tensors) for _ in range(2))
    is_fixed = (
        "empty" not in info.name and judge(lambda: (first, []), second, True)["outcome"] == "right"
    )
    send({"exports": True, "values compared": is_fixed})
    for name, run in reversed(list(zip(EXPORTERS, (plain, ours), strict=True))):
        send({name: judge(lambda run=run: run(sample, program), expected, is_fixed)})


def in_child(info: Any) -> dict[str, Any]:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def work() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The exporters print their failed graphs.
        measure(info, results.put)

    child = context.Process(target=work)
    child.start()
    child.join(TIMEOUT)
    child.kill()
    row = {"op": info.full_name, "exports": False}
    while not results.empty():
        row |= results.get()
    return row


def summarise(rows: list[dict[str, Any]]) -> None:
    taken = [row for row in rows if row["exports"]]
    print(f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}")
    print(f"{len(rows)} operators tried, of which torch.export takes {len(taken)}")
    lines = []
    for name in EXPORTERS:
        counts = collections.Counter(row.get(name, {}).get("outcome", "crashed") for row in taken)
        share = f"{counts['right'] / max(len(taken), 1):.1%}"
        lines.append([name, *(counts[each] for each in OUTCOMES), share])
    print(table(lines, ["", *OUTCOMES, "share"]))
    own = {row["op"]: row.get("opgraft", {"outcome": "crashed"}) for row in taken}
    means = (" and ".join(x["means"]) or "nothing" for x in own.values() if x["outcome"] == "right")
    print(table(collections.Counter(means).most_common(), ["opgraft needed", "operators"]))
    for name, result in own.items():
        if result["outcome"] != "right":
            print(f"{name}: {result['outcome']}: {result.get('why', '')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth operator")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.

    infos = [x for x in op_db if x.supports_dtype(torch.float32, "cpu")][:: options.every]
    options.results.touch()
    rows = {x["op"]: x for x in map(json.loads, options.results.read_text().splitlines())}
    if pending := [info for info in infos if info.full_name not in rows]:
        # The children inherit all that this first export imports.
        measure(next(x for x in op_db if x.name == "digamma"), lambda _: None)
        gc.freeze()
    for info in pending:
        rows[info.full_name] = in_child(info)
        with options.results.open("a") as file:
            print(json.dumps(rows[info.full_name]), file=file)
    summarise([rows[info.full_name] for info in infos])


if __name__ == "__main__":
    main()
