"""`opgraft engine`: builds a TensorRT engine, and compares its outputs with the source model's."""

import argparse
import dataclasses
import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.findings import Finding, any_failed
from opgraft.base.paths import atomic_write
from opgraft.cli.common import (
    Result,
    add_model_arguments,
    add_precision_options,
    load_libraries,
    report,
)
from opgraft.graph.files import load_model
from opgraft.runtimes.source_model import SourceModel, is_index_error
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.compare import (
    CHECK,
    compare_outputs,
    default_tolerance,
    is_affordable,
    opt_shape_inputs,
    output_choices,
    profile_at,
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
    parser.add_argument(
        "--no-check-sizes", action="store_true", help="compare at the opt shapes only"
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

    findings = _compare(args, model, profile, built.plan)
    lines = [*built.notes, f"{args.output} was not written"]
    if not any_failed(findings):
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
    return report(findings, "\n".join(lines), output=str(args.output), **details)


def _compare(
    args: argparse.Namespace, model: ir.Model, profile: Profile, plan: bytes
) -> list[Finding]:
    """Compares at the opt shapes, and then at the min and the max shapes where those differ."""
    ends = [end for end in ("min", "max") if profile_at(profile, end) != profile_at(profile, "opt")]
    ends = [] if args.no_check_sizes else ends
    obstacle = "it was turned off" if args.no_check else require_builder().why_it_cannot_run()
    if args.no_check or (obstacle and not ends):
        return [Finding("engine", CHECK, "not run", obstacle or "")]
    try:
        source = SourceModel(model, args.model)
        inputs = opt_shape_inputs(model, profile)
        expected = source.run(inputs)
    except Error as error:
        return [Finding("engine", CHECK, "not run", f"ONNX Runtime cannot run the source: {error}")]
    tolerance = (
        default_tolerance(model, args.precision) if args.tolerance is None else args.tolerance
    )
    load_engine = functools.cache(lambda: Engine(plan, trusted=True))

    def compared(inputs: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> Finding:
        if obstacle:
            return Finding("engine", CHECK, "not run", obstacle)
        try:
            names = [port.name for port in load_engine().outputs]
            found = dict(zip(names, load_engine().run_arrays(inputs), strict=True))
        except Error as error:
            return Finding("engine", CHECK, "failed", str(error))
        ordered = {name: found[name] for name in expected}
        return compare_outputs(ordered, list(expected.values()), tolerance, output_choices(model))

    findings = [compared(inputs, expected)]
    for end in ends:
        check = f"{CHECK} at the {end} shapes"
        if end == "max" and not is_affordable(model, profile):
            findings.append(Finding("engine", check, "not run", "they are too large for the CPU"))
            continue
        inputs = opt_shape_inputs(model, profile_at(profile, end))
        try:
            findings.append(dataclasses.replace(compared(inputs, source.run(inputs)), check=check))
        except Error as error:
            # Random inputs are 0 or 1, so only at the min shapes can they be what is out of range.
            is_doubtful = end == "min" and is_index_error(error) and _has_integers(inputs)
            detail = f"the source model runs at the opt shapes, but not at these: {error}"
            findings.append(
                Finding("engine", check, "not run" if is_doubtful else "failed", detail)
            )
    return findings


def _has_integers(inputs: dict[str, np.ndarray]) -> bool:
    return any(array.dtype.kind in "iu" for array in inputs.values())
