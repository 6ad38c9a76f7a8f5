"""`opgraft engine`: builds a TensorRT engine, and compares its outputs with the source model's."""

import argparse
from pathlib import Path

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.findings import Finding
from opgraft.base.paths import atomic_write
from opgraft.cli.common import (
    Result,
    add_model_arguments,
    add_precision_options,
    load_libraries,
    report,
)
from opgraft.graph.files import load_model
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.compare import (
    CHECK,
    compare_outputs,
    default_tolerance,
    opt_shape_inputs,
    output_choices,
)
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.package import require_builder
from opgraft.runtimes.trt.profile import Profile, make_profile, parse_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    for flags in (["--minShapes"], ["--optShapes", "--shapes"], ["--maxShapes"]):
        parser.add_argument(*flags, default="", metavar="NAME:1x3x224x224,...")
    add_precision_options(parser)
    parser.add_argument(
        "--builderOptimizationLevel", type=int, metavar="N", help="0 builds fastest; up to 5"
    )
    parser.add_argument("--timingCacheFile", "--timing-cache", type=Path, metavar="FILE")
    parser.add_argument(
        "--workspace", type=int, metavar="MIB", help="the workspace limit of a layer"
    )
    parser.add_argument(
        "--no-embed", action="store_true", help="leave the op libraries out of the engine"
    )
    parser.add_argument(
        "--tolerance", type=float, help="the largest relative error against the source model"
    )
    parser.add_argument(
        "--no-check", "--skipInference", action="store_true", help="do not compare with the source"
    )


def run(args: argparse.Namespace) -> Result:
    profile = make_profile(*map(parse_shapes, (args.minShapes, args.optShapes, args.maxShapes)))
    model = load_model(args.model)
    load_libraries(args)
    options = BuildOptions(
        precision=args.precision,
        embed=not args.no_embed,
        timing_cache=args.timingCacheFile,
        workspace_bytes=None if args.workspace is None else args.workspace << 20,
        optimization_level=args.builderOptimizationLevel,
    )
    built = build_engine(args.model, profile, options)

    finding = _compare(args, model, profile, built.plan)
    lines = [*built.notes, f"{args.output} was not written"]
    if finding.status != "failed":
        with atomic_write(args.output) as draft:
            draft.write_bytes(built.plan)
        lines[-1] = (
            f"{args.output}: {len(built.plan) / 2**20:.1f} MiB, built by {require_builder()}"
        )
        if libraries := ", ".join(sorted(set(built.label.ops.values()))):
            lines.append(f"It {'embeds' if built.label.embedded else 'needs'} {libraries}")
    details = {
        "builder": str(require_builder()),
        "notes": built.notes,
        **built.label.summary(),
    }
    return report([finding], "\n".join(lines), output=str(args.output), **details)


def _compare(args: argparse.Namespace, model: ir.Model, profile: Profile, plan: bytes) -> Finding:
    if obstacle := "it was turned off" if args.no_check else require_builder().why_it_cannot_run():
        return Finding("engine", CHECK, "not run", obstacle)
    try:
        inputs = opt_shape_inputs(model, profile)
        session = ort.session(
            args.model, providers=["CPUExecutionProvider"], options=ort.quiet_options()
        )
        expected = ort.run(session, inputs)
    except Error as error:
        return Finding("engine", CHECK, "not run", f"ONNX Runtime cannot run the source: {error}")
    try:
        engine = Engine(plan, trusted=True)
        found = dict(
            zip((port.name for port in engine.outputs), engine.run_arrays(inputs), strict=True)
        )
    except Error as error:
        return Finding("engine", CHECK, "failed", str(error))
    tolerance = (
        default_tolerance(model, args.precision) if args.tolerance is None else args.tolerance
    )
    return compare_outputs(
        {each.name: found[each.name] for each in session.get_outputs()},
        expected,
        tolerance,
        output_choices(model),
    )
