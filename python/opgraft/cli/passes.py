"""Writes the result of `graft`, `fold` or `lower`, after ONNX Runtime has tried to load it."""

import argparse
import logging
from pathlib import Path

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.text import printable
from opgraft.graph.files import save_model
from opgraft.runtimes.load_check import is_for_the_cpu, load_problem


def save_result(model: ir.Model, args: argparse.Namespace) -> None:
    """Refuses a result that has stopped loading.

    If the input does not load either, there is only a warning: TensorRT takes many models that
    break ONNX's rules.
    """

    def check(draft: Path) -> None:
        if not (problem := load_problem(draft)):
            return
        problem = problem.replace(str(draft), str(args.output))
        if not load_problem(args.model):
            raise Error(f"{args.output} was not written, since it would not load: {problem}")
        warning = f"opgraft: ONNX Runtime loads neither {args.model} nor the result: {problem}"
        logging.getLogger("opgraft").warning(printable(warning))

    save_model(model, args.output, check=check if is_for_the_cpu(model) else None)
