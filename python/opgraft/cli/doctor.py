"""`opgraft doctor`: describes this machine, and names all that keeps a model from TensorRT."""

import argparse
import collections
import dataclasses
from pathlib import Path

from opgraft import _core
from opgraft._core import Error
from opgraft.base.library import open_any
from opgraft.base.paths import library_path
from opgraft.base.text import printable, table
from opgraft.cli.common import Result, add_library_option
from opgraft.graph.diagnosis import Diagnosis, diagnose
from opgraft.graph.files import load_model
from opgraft.graph.tensorrt.version import SUPPORTED
from opgraft.tools.doctor.machine import ask_registry, describe_machine, tensorrt_libraries
from opgraft.tools.doctor.onnx_model import diagnose_onnx, resolve_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", type=Path, metavar="MODEL")
    parser.add_argument(
        "--arch",
        action="append",
        type=int,
        help="a GPU to run on, such as 87; by default this machine's GPUs",
    )
    parser.add_argument(
        "--target",
        metavar="tensorrt:VERSION",
        help=f"{SUPPORTED}, or rtx: fail if it would refuse or misread the model",
    )
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    if args.target is not None and args.model is None:
        raise Error("--target needs a model")
    target = args.model and resolve_target(args.target or "tensorrt")
    model = None if args.model is None else load_model(args.model)
    libraries = list(
        dict.fromkeys([library_path(), *(x for each in args.library for x in open_any(each))])
    )
    registries = [ask_registry(runtime, libraries) for runtime in tensorrt_libraries()]
    machine = describe_machine()
    machine["bundled ops"] = ", ".join(
        [
            "cpu",
            *(f"sm_{each}" for each in _core.open_library(str(library_path())).cuda_architectures),
        ]
    )
    for registry in registries:
        machine[f"{registry.runtime} registry"] = "; ".join(
            [f"{len(registry.creators)} plugins", *registry.problems]
        )

    architectures = args.arch or [architecture for _, architecture in _core.gpus()]
    nodes = [] if model is None else list(diagnose(model, registries, architectures))
    text = table(machine.items())
    data = {"machine": machine, "nodes": [dataclasses.asdict(each) for each in nodes]}
    if model is None:
        return Result(data, text)

    # `nodes` says whether each unknown node is a plugin that can be found.
    report = diagnose_onnx(model, target, plugins_are_checked=True)
    failing = {(each.op, each.detail) for each in nodes if each.cause}
    if not target.is_rtx:  # It takes no plugins, so the report has those nodes already.
        report = dataclasses.replace(report, missing_plugins=len(failing))
    if args.target is None:  # The model may be meant for ONNX Runtime.
        hint = "With --target tensorrt:VERSION, what is in that version's way fails the command"
        report.notes.append(hint)
    failed = bool(failing) or (args.target is not None and not report.passed)
    return Result(data | report.to_dict(), f"{text}\n\n{report}\n\n{_text(nodes)}", failed)


def _text(diagnoses: list[Diagnosis]) -> str:
    alike = collections.defaultdict(list)
    for each in diagnoses:
        alike[dataclasses.replace(each, node="")].append(each.node)
    lines = []
    for each, nodes in alike.items():
        others = f" and {len(nodes) - 1} more" if nodes[1:] else ""
        verdict = f"fails ({each.cause})" if each.cause else "ok"
        lines.append(printable(f"{each.op}, {nodes[0]}{others}: {verdict}: {each.detail}"))
        lines += [printable(f"  fix: {each.fix}")] if each.fix else []
    return "\n".join(lines) or "The model has no custom nodes."
