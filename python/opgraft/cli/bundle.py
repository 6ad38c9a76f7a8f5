"""`opgraft bundle`: writes a model into a Triton Inference Server repository."""

import argparse
from pathlib import Path

from opgraft.base.text import printable
from opgraft.cli.common import Result, add_library_option, is_engine_file, load_libraries
from opgraft.tools.serving.triton import BACKENDS, Bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file, or an engine")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        help="by default tensorrt for a .engine, .plan or .trt file, else onnxruntime",
    )
    parser.add_argument("--name", help="the model's name; by default the file name")
    parser.add_argument("--max-batch-size", type=int, default=0, help="0 turns batching off")
    parser.add_argument(
        "--served-at", type=Path, metavar="DIR", help="where the server will see the repository"
    )
    add_library_option(parser)


def run(args: argparse.Namespace) -> Result:
    load_libraries(args)
    bundle = Bundle(
        args.name or args.model.stem,
        args.backend or ("tensorrt" if is_engine_file(args.model) else "onnxruntime"),
        (args.served_at or args.output).absolute(),
        args.max_batch_size,
    )
    command, folder = bundle.write(args.model, args.output), args.output / bundle.name
    data = {"model": str(folder), "backend": bundle.backend, "command": command}
    return Result(
        data, f"{printable(f'{folder}: for the {bundle.backend} backend')}\n{printable(command)}"
    )
