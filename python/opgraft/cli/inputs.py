"""The options that give a model its inputs."""

import argparse
from typing import Any

from opgraft._core import Error
from opgraft.graph.model_inputs import input_types, random_inputs, read_inputs
from opgraft.runtimes.trt.profile import parse_shapes

INPUT_HELP = "NAME=FILE.npy, FILE.npy for the next input, or FILE.npz with arrays by name"


def add_input_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("-i", "--input", action="append", default=[], help=INPUT_HELP)
    parser.add_argument(
        "--shapes", default="", metavar="NAME:1x3x224x224,...", help="the shapes of random inputs"
    )


def model_inputs(args: argparse.Namespace, model: Any) -> dict[str, Any]:
    if args.input and args.shapes:
        raise Error("--shapes is for random inputs, so it does not go with --input")
    if args.input:
        return read_inputs(args.input, input_types(model))
    return random_inputs(model, parse_shapes(args.shapes))
