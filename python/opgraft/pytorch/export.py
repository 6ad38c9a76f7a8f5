"""opgraft.export: runs torch.onnx.export, and adds a function body for each custom node."""

import collections
import logging
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim

from opgraft._core import Error
from opgraft.base.graft_policy import Policy
from opgraft.base.op import Op, find
from opgraft.base.paths import StrPath
from opgraft.base.text import error_summary
from opgraft.graph.bodies import attach_bodies, built_in_body, normalised, standard_opset
from opgraft.graph.files import save_model
from opgraft.graph.fusion import fuse
from opgraft.graph.lower import lower
from opgraft.graph.needs import record_needs
from opgraft.graph.nodes import all_nodes, is_custom, label, name_of
from opgraft.graph.tensorrt import prepare
from opgraft.graph.tensorrt.misread import spell_out_portably
from opgraft.graph.tensorrt.refused import rewrite_refused_forms
from opgraft.graph.tensorrt.target import Target
from opgraft.graph.tensorrt.version import parse_target
from opgraft.pytorch.arguments import Arguments
from opgraft.pytorch.calling import Example
from opgraft.pytorch.carried_state import carried_state, container_update
from opgraft.pytorch.caveats import collected_caveats
from opgraft.pytorch.export_checks import Export, correct_inputs, restore_lost_constants
from opgraft.pytorch.fake import example_value
from opgraft.pytorch.fusing import grafted_for_export
from opgraft.pytorch.outputs import name_outputs, updated_inputs
from opgraft.pytorch.padding.outputs import keep_padding
from opgraft.pytorch.reference import call_reference
from opgraft.pytorch.removal.fallback import is_fallback
from opgraft.pytorch.removal.remover import Goal, Remover
from opgraft.pytorch.removal.report import Removal, summary_of
from opgraft.pytorch.removal.translation import run_exporter
from opgraft.runtimes.fold import fold

OPSET = 20  # The first with 5-D GridSample.
logger = logging.getLogger("opgraft")


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    path: StrPath,
    dynamic_shapes: Any = None,
    *,
    graft: bool | Mapping[str, Any] = False,
    fallback: bool = False,
    fixed_size: bool = False,
    target: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    check: bool = True,
    check_sizes: bool = True,
    **options: Any,
) -> list[Removal]:
    """Writes an ONNX file that runs the ops' kernels where their library is loaded, and their
    references where it is not.

    `graft` applies `opgraft.graft` for TensorRT first, and may hold its keyword arguments. In a
    grafted model's graph, ops are fused with the nodes around them. `target`, such as
    "tensorrt:10.3", writes the file for that version's parser alone, as `opgraft prepare` does.
    `options` go to `torch.onnx.export`.

    What is in the way is rewritten in standard ONNX, or else replaced by a bundled op. With
    `fallback`, the rest becomes ops that call PyTorch. The result lists all that was removed.

    With `fixed_size`, outputs whose length depends on data are padded, and their counts follow.

    Nothing is written unless the file loads, and equals the model at other sizes in the ranges of
    `dynamic_shapes`. A difference on the example is a warning. `check_sizes=False` skips these
    comparisons, and `check=False` all checks.
    """
    version = None if target is None else parse_target(target)
    example = Example.of(model, args, kwargs)
    grafted, fusion = grafted_for_export(model, example, graft, target="tensorrt")
    tensorrt = Target.of(version or "tensorrt") if version or fallback else None
    goal = Goal(
        tensorrt, onnxruntime=version is None, fallback=fallback, check=check, fixed_size=fixed_size
    )
    result = export_example(
        grafted, example, dynamic_shapes, version is None, fusion, goal=goal, **options
    )
    if check:
        _check(result, model, check_sizes, must_load=version is None, fallback=fallback)
    exported = result.program.model
    if fixed_size:
        keep_padding(exported)
    if result.obstacles:
        logger.warning("opgraft: still in the way: %s", goal.explain(result.obstacles))
    if version is not None:
        prepare(exported, version)
    for node in spell_out_portably(exported):
        warnings.warn(
            f"{label(node)} is a cubic GridSample, which the parser of TensorRT up to 11.1 "
            "silently reads as nearest: before trtexec, export with target= or graft=True",
            stacklevel=2,
        )
    save_model(exported, path)
    if summary := summary_of(result.removals):
        logger.warning("opgraft: %s", summary)
    return list(result.removals)


def _check(result: Export, model: Any, sizes: bool, must_load: bool, fallback: bool) -> None:
    is_module = isinstance(model, torch.nn.Module)
    if is_module and (state := carried_state(model, result.example, result.program)):
        warnings.warn(state, stacklevel=3)
    if is_module and (update := container_update(model, result.example)):
        warnings.warn(update, stacklevel=3)
    for index in updated_inputs(result.program):
        name = result.program.model.graph.inputs[index].name
        warnings.warn(f"forward writes to its input {name}, but the file does not", stacklevel=3)
    report = result.check(
        model, sizes=sizes, must_load=must_load, on_example=must_load and not fallback
    )
    report.raise_if_failed()
    if not fallback:  # That has compared them already, call by call.
        report.warn_of_difference()
    if report.findings:
        logger.log(
            logging.WARNING if report.is_weak else logging.INFO, "opgraft: %s", report.summary()
        )


def export_program(
    model: Any, args: Any, dynamic_shapes: Any, warn: bool = True, **options: Any
) -> Any:
    """Exports the model, and returns the torch.onnx.ONNXProgram with function bodies attached."""
    example = Example.of(model, args, options.pop("kwargs", None))
    return export_example(model, example, dynamic_shapes, warn, **options).program


def export_example(
    model: Any,
    example: Example,
    dynamic_shapes: Any,
    warn: bool = True,
    fusion: Policy | None = None,
    *,
    goal: Goal | None = None,
    **options: Any,
) -> Export:
    """Without a `goal`, nothing that is in the way is removed."""
    if not options.get("dynamo", True):
        raise Error("opgraft.export takes the dynamo exporter only; call torch.onnx.export instead")
    settings = {"opset_version": OPSET, "verbose": False, **options, "dynamo": True}
    # The exporter would read a tensor that is given twice from one input only.
    tensors = example.tensors()
    first = {id(tensor): index for index, tensor in reversed(list(enumerate(tensors)))}
    if len(first) < len(tensors):
        example = example.with_tensors(
            [x if first[id(x)] == index else x.detach().clone() for index, x in enumerate(tensors)]
        )
    if goal is None:
        program, assumptions = run_exporter(model, example, dynamic_shapes, settings)
        result = Export(program, example, dynamic_shapes, assumptions)
        restore_lost_constants(result.program.model)
    else:
        with collected_caveats() as caveats:
            result = Remover(model, example, dynamic_shapes, settings, goal).export()
        result.caveats = caveats
        correct_inputs(result, model)

    program = result.program
    name_outputs(program, len(options.get("output_names") or ()))
    if fusion is not None:
        fold(program.model, only_custom=True)  # A runtime would have folded the original calls.
        for decision in fuse(program.model, fusion):
            verb = "became" if decision.grafted else "did not become"
            logger.info("opgraft: %s %s %s: %s", decision.where, verb, decision.op, decision.why)
    fuse(program.model, None)
    maker = _BodyMaker(program)
    ops = {node: find(name_of(node)) for node in all_nodes(program.model) if is_custom(node)}
    nodes = [node for node, op in ops.items() if op and not is_fallback(op)]
    for name in attach_bodies(program.model, {node: maker.body_of(node) for node in nodes}):
        cause = "its nodes need different bodies" if "::" in name else "it has no domain"
        reason = maker.failures.get(name, f"{cause}; `opgraft lower` writes a file that does not")
        if warn:
            warnings.warn(
                f"{name} has no function body, so the file needs the op's library: {reason}",
                stacklevel=3,
            )
    record_needs(program.model)
    return result


class _BodyMaker:
    def __init__(self, program: Any) -> None:
        self.failures: dict[str, str] = {}
        self._opset = standard_opset(program.model)
        self._exported: dict[str, ir.Graph] = {}
        self._calls = collections.defaultdict(list)
        for module in program.exported_program.graph_module.modules():
            if isinstance(module, torch.fx.GraphModule):
                for call in module.graph.nodes:
                    self._calls[call.name].append(call)

    def body_of(self, node: ir.Node) -> ir.Graph | None:
        op = find(name_of(node))
        assert op is not None
        try:
            body = built_in_body(node, self._opset)
            return self._from_reference(op, node) if body is None else body
        except (Error, torch.onnx.OnnxExporterError) as error:
            cause = error if isinstance(error, Error) else error.__cause__ or error
            self.failures[op.name.qualified] = error_summary(cause)
            return None

    def _from_reference(self, op: Op, node: ir.Node) -> ir.Graph:
        if op.reference is None:
            raise Error("it has no reference; attach one with @opgraft.reference")
        origin = re.match(r"%(\w+)", node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        calls = self._calls[origin[1]] if origin else []
        examples = {example.key: example for example in (_Example(op, call) for call in calls)}
        if len(examples) != 1:
            raise Error("its node cannot be traced back to one call")
        [(key, example)] = examples.items()
        if key not in self._exported:
            self._exported[key] = example.export(self._opset, len(node.inputs))
        return self._exported[key]


class _Example:
    """One call of an op, with tensors of the sizes that it was traced with."""

    def __init__(self, op: Op, call: torch.fx.Node) -> None:
        args, self._attributes = torch.fx.map_arg(
            (call.args, call.kwargs), lambda each: each.meta["val"]
        )
        self._op = op
        self._tensors, self._sizes = Arguments(op.schema).split(args)
        described = [x if x is None else (x.dtype, x.shape) for x in self._tensors]
        self.key = repr((op.name, described, self._sizes, self._attributes))

    def export(self, opset: int, num_inputs: int) -> ir.Graph:
        inputs, dynamic = [], []
        for tensor in self._tensors:
            shape = () if tensor is None else tensor.shape
            extents = [2 if (known := example_value(extent)) is None else known for extent in shape]
            inputs.append(torch.zeros(extents, dtype=None if tensor is None else tensor.dtype))
            # Static extents are exported as dynamic where possible, so one body fits more nodes.
            dynamic.append(
                {
                    axis: Dim.AUTO if isinstance(extent, int) else Dim.DYNAMIC
                    for axis, extent in enumerate(shape)
                }
            )
        for size in self._sizes:
            inputs.append(torch.ones(len(size or ()), dtype=torch.int64))
            dynamic.append({})
        arguments, shapes = tuple(inputs[:num_inputs]), (tuple(dynamic[:num_inputs]),)
        model = export_program(
            AsModule(self._call), arguments, shapes, warn=False, opset_version=opset
        ).model
        lower(model)
        rewrite_refused_forms(model)
        spell_out_portably(model)
        return normalised(model.graph)

    def _call(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = [*self._tensors, *self._sizes]
        flat: list[Any] = [
            None if original is None else inputs[index] for index, original in enumerate(given)
        ]
        tensors, sizes = flat[: len(self._tensors)], flat[len(self._tensors) :]
        sizes = [size if size is None else size.tolist() for size in sizes]
        for extent in (extent for size in sizes for extent in size or ()):
            torch._check(extent >= 0)
        return call_reference(
            self._op, Arguments(self._op.schema).join(tensors, sizes), self._attributes
        )


class AsModule(torch.nn.Module):
    """Wraps a function as a module, since the exporters take only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args: Any) -> Any:
        return self.function(*args)
