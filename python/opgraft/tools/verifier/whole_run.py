"""Runs a whole model as users do, and reads from ONNX Runtime's profile which kernels ran."""

import collections
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from opgraft.base.op import find
from opgraft.graph.nodes import is_custom, name_of
from opgraft.runtimes import ort
from opgraft.tools.verifier.kernel_checks import nested_nodes


def run_whole(
    path: Path, model: ir.Model, feeds: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the outputs, and a line for each custom op that says whether its kernel ran."""
    options = ort.quiet_options()
    with tempfile.TemporaryDirectory(prefix="opgraft-") as folder:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        # Otherwise a custom node with constant inputs would run before profiling starts.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "ConstantFolding"
        )
        # TF32 would differ from the runs on the CPU that this one is compared with.
        on_gpu = [(ort.CUDA_PROVIDER, {"use_tf32": 0})] * ort.has_cuda()
        session = ort.session(path, providers=[*on_gpu, "CPUExecutionProvider"], options=options)
        arrays = ort.run(session, feeds)
        # The profiler does not escape names, so the file as a whole may not be valid JSON.
        events = Path(session.end_profiling()).read_text(errors="replace").splitlines()
    calls = collections.Counter(filter(None, map(_kernel_call, events)))

    lines = []
    for name in dict.fromkeys(
        name_of(node) for node in nested_nodes(model.graph) if is_custom(node)
    ):
        op = find(name)
        runs = [f"{n} x on {where}" for (kind, where), n in calls.items() if kind == name.name]
        if runs:
            source = op.library_path.name if op else "ONNX Runtime"
            lines.append(f"{name}: the kernel of {source} ran, {', '.join(runs)}")
        else:
            lines.append(f"{name}: no kernel ran" + ("" if op else ", but its function body"))
    outputs = dict(zip((each.name for each in session.get_outputs()), arrays, strict=True))
    return outputs, [f"Runtime: {ort.describe(session)}", *(lines or ["There is no custom node"])]


def _kernel_call(event: str) -> tuple[str, str] | None:
    try:
        details = json.loads(event[event.rindex('"args"') :].partition(":")[2].rstrip(",")[:-1])
        return details["op_name"], details["provider"].removesuffix("ExecutionProvider")
    except (KeyError, ValueError):
        return None
