"""One run of `torch.onnx.export`, which applies the rewrites and notes all that it cannot export.

The exporter has no public hook between its steps. So its functions are intercepted, for this
thread alone: those that decompose the program, and the one that picks a call's translation.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import evaluator
from torch.onnx._internal.exporter import _decomp, _dispatching, _fx_passes
from torch.utils import _pytree as pytree

from opgraft._core import Error
from opgraft.base.mappings import Inexact
from opgraft.base.text import error_summary
from opgraft.graph.nodes import all_nodes, label
from opgraft.pytorch import interception
from opgraft.pytorch.arguments import tensors_in
from opgraft.pytorch.assumptions import Assumption, recorded_assumptions
from opgraft.pytorch.calling import Example
from opgraft.pytorch.exporter_registry import registry_reused
from opgraft.pytorch.model_state import Snapshot
from opgraft.pytorch.removal import calls
from opgraft.pytorch.removal.calls import Call
from opgraft.pytorch.removal.python_asserts import asserts_as_calls
from opgraft.pytorch.removal.report import ExportError, Obstacle, Removal
from opgraft.pytorch.removal.shape_tensors import shapes_as_tensors
from opgraft.pytorch.removal.size_arithmetic import python_arithmetic
from opgraft.pytorch.rewrites import rewrite_of
from opgraft.pytorch.rewrites.rule import Rewrite, Stage

Functions = Mapping[str, Callable[..., Any]]
MISSING_DOMAIN = "opgraft.missing"  # For the nodes that stand for calls without a translation.
_MAX_PASSES = 4  # A rewrite may use an operator that needs a rewrite itself.
_REGISTRY_LOG = logging.getLogger("torch.onnx._internal.exporter._registration")


def run_exporter(
    model: Any, example: Example, dynamic_shapes: Any, settings: Mapping[str, Any]
) -> tuple[Any, list[Assumption]]:
    """Returns the `torch.onnx.ONNXProgram`, and what the exporter assumed about sizes."""
    args, kwargs, _ = example
    if args and isinstance(args[-1], dict) and not kwargs:
        args = (*args, {})  # The exporter takes a last dict for the keywords.
    # The exporter leaves its fake tensors in any nested state that the model assigns to.
    snapshot = Snapshot(model) if isinstance(model, torch.nn.Module) else Snapshot()
    _REGISTRY_LOG.addFilter(_is_not_torchvision_warning)
    try:
        with recorded_assumptions() as assumptions, registry_reused(), python_arithmetic():
            program = torch.onnx.export(
                model, args, kwargs=kwargs or None, dynamic_shapes=dynamic_shapes, **settings
            )
    except torch.onnx.OnnxExporterError as error:
        if isinstance(error.__cause__, Error):  # It would be buried in the exporter's advice.
            raise error.__cause__ from None
        raise
    finally:
        _REGISTRY_LOG.removeFilter(_is_not_torchvision_warning)
        snapshot.restore()
    return program, assumptions


def _is_not_torchvision_warning(record: logging.LogRecord) -> bool:
    """Filters out the exporter's torchvision warning, which it repeats for every function body."""
    return not record.getMessage().startswith("torchvision is not installed")


def _working_decompositions(call: interception.Call) -> dict[Any, Any]:
    """That of `diagonal_scatter` writes to a view, which ends the export. It has a rewrite."""
    table: dict[Any, Any] = call.run()
    table.pop(torch.ops.aten.diagonal_scatter.default, None)
    return table


class Translation:
    def __init__(self, for_tensorrt: bool, functions: Functions | None = None) -> None:
        """`functions` replace calls of the captured program, by tag."""
        self._for_tensorrt, self._functions = for_tensorrt, functions or {}
        self.captured: Any = None
        """The `ExportedProgram` before its decomposition. None if `torch.export` failed."""
        self.program: Any = None
        """The `ONNXProgram`. It is complete only if there are no obstacles."""
        self.assumptions: list[Assumption] = []
        self.removals: list[Removal] = []
        self.obstacles: list[Obstacle] = []
        self._origins: dict[str, Call] = {}
        self._latest: dict[str, Call] = {}  # The calls of the program that is being worked on.
        self._refusals: dict[str | None, str] = {}
        self._missing: dict[str, Obstacle] = {}

    def run(
        self, model: Any, example: Example, dynamic_shapes: Any, settings: Mapping[str, Any]
    ) -> "Translation":
        """Raises the exporter's error if no call is to blame for it."""
        try:
            with self._hooks(), asserts_as_calls(), shapes_as_tensors():
                self.program, self.assumptions = run_exporter(
                    model, example, dynamic_shapes, settings
                )
        except torch.onnx.OnnxExporterError as error:
            self.obstacles = [*self._missing.values(), *self._blamed_for(error.__cause__ or error)]
            if not self.obstacles:
                raise
            return self
        if self._missing:  # Those that only fed an assert are not in the way.
            passes.RemoveUnusedNodesPass()(self.program.model)
            left = [x.op_type for x in all_nodes(self.program.model) if x.domain == MISSING_DOMAIN]
            self.obstacles = [self._missing[op_type] for op_type in left]
            self.program.model.opset_imports.pop(MISSING_DOMAIN, None)
        return self

    def obstacle(self, call: Call, why: str) -> Obstacle:
        """Blames the captured call that `call` came from."""
        origin = self._origins.get((tag := calls.tag_of(call)) or "", call)
        found = Obstacle(tag, calls.name_of(origin), calls.line_of(origin), why)
        return found.noting(self._refusals[tag]) if tag in self._refusals else found

    def obstacle_at(self, node: ir.Node, why: str) -> Obstacle:
        """The optimiser drops the metadata of some nodes, but keeps their outputs' names."""
        origin = re.match(r"%(\w+)", node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
        names = [origin[1]] if origin else [(x.name or "").split("__")[0] for x in node.outputs]
        found = [call for call in self._latest.values() if call.name in names]
        # Branches and loops number their calls anew.
        exact = [x for x in found if x is node.meta.get("node")] or found
        if len(exact) == 1:
            return self.obstacle(exact[0], why)
        return Obstacle(None, f"{label(node)} ({node.op_type})", "", why)

    def _blamed_for(self, error: BaseException) -> Iterator[Obstacle]:
        for call in self._executing(error):
            yield self.obstacle(call, f"the exporter fails on it ({error_summary(error)})")

    def _executing(self, error: BaseException) -> list[Call]:
        """PyTorch adds the name of the call to the error, the innermost first."""
        names = re.findall(r"(?:While executing|when translating node) %(\w+)", str(error))[:1]
        return [call for call in self._latest.values() if call.name in names]

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        places = [
            interception.Place(_fx_passes, "decompose_with_registry", self._decompose),
            interception.Place(_dispatching, "dispatch", self._dispatch),
        ]
        with interception.intercepted(places, lambda call: call.key(call)):
            yield

    def _decompose(self, intercepted: interception.Call) -> Any:
        self.captured, *others = intercepted.args
        self._origins = calls.calls_of(self.captured)
        if not tensors_in([node.meta.get("val") for node in self.captured.graph.nodes]):
            raise ExportError("the model neither takes nor computes a tensor")

        def decompose(program: Any) -> Any:
            place = interception.Place(_decomp, "create_onnx_friendly_decomposition_table", "table")
            with interception.intercepted([place], _working_decompositions):
                return intercepted.original(program, *others, **intercepted.kwargs)

        # Rewrites come before PyTorch's decompositions, and also take what those have produced.
        given = {self._origins[tag]: function for tag, function in self._functions.items()}
        with calls.tagged(self.captured):
            rewrites = self._rewrites(self.captured, "captured")
            program = self._retrace(decompose, self.captured, rewrites, given)
        for _ in range(_MAX_PASSES):
            if not (rewrites := self._rewrites(program, "decomposed")):
                break
            program = self._retrace(decompose, program, rewrites, {})
        calls.return_numbers_as_tensors(program)
        return program

    def _retrace(
        self,
        decompose: Callable[[Any], Any],
        program: Any,
        rewrites: dict[Call, Rewrite],
        given: Mapping[Call, Callable[..., Any]],
    ) -> Any:
        """If a rewrite cannot be traced, as on a size that depends on the data, its call stays."""
        self._latest = calls.calls_of(program)
        calls.forget_pending_sizes(program)
        functions = {call: rewrite.function for call, rewrite in rewrites.items()}
        try:
            with calls.replaced(program, {**functions, **given}):
                result = decompose(program)
        except Exception as error:
            failed = [call for call in self._executing(error) if call in rewrites]
            if not failed:
                raise
            for call in failed:
                self._refusals[calls.tag_of(call)] = f"its rewrite fails ({error_summary(error)})"
            others = {call: x for call, x in rewrites.items() if call not in failed}
            return self._retrace(decompose, program, others, given)
        self._latest = calls.calls_of(result)
        for call, rewrite in rewrites.items():
            _, source, where, *_ = self.obstacle(call, "")
            self.removals.append(
                Removal(
                    source, where, "rewrite", f"as {rewrite.into}", is_unrolled=rewrite.is_unrolled
                )
            )
        return result

    def _rewrites(self, program: Any, stage: Stage) -> dict[Call, Rewrite]:
        found = {}
        for call in calls.calls_of(program).values():
            rewrite, tag = rewrite_of(call.target), calls.tag_of(call)
            if rewrite is None or stage not in rewrite.stages or tag in self._refusals:
                continue
            is_given = stage == "captured" and tag in self._functions
            if is_given or (rewrite.nodes and not self._for_tensorrt):
                continue
            if rewrite.matches and not rewrite.matches(call):
                continue
            args, kwargs = calls.traced_arguments(call)
            try:
                if rewrite.check:
                    rewrite.check(*args, **kwargs)
                found[call] = rewrite
            except Inexact as reason:
                self._refusals[tag] = str(reason)
        return found

    def _dispatch(self, intercepted: interception.Call) -> Any:
        translate, message = intercepted.run()
        return functools.partial(self._translate, intercepted.args[0], translate), message

    def _translate(self, call: Call, translate: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Writes a stand-in for a call that fails, so that one run finds them all."""
        why = f"the exporter has no ONNX form for {call.target}"
        if translate is not None:
            try:
                return translate(*args, **kwargs)
            except Error:
                raise
            except Exception as error:  # Translations refuse a call in many ways.
                why = f"the exporter fails on {call.target} ({error_summary(error)})"
        op_type = f"Missing{len(self._missing)}"
        self._missing[op_type] = self.obstacle(call, why)
        inputs = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, ir.Value)]
        is_several = isinstance(value := call.meta.get("val"), tuple | list)
        count = len(value) if is_several else 1  # type: ignore[arg-type]
        node = ir.node(op_type, inputs, domain=MISSING_DOMAIN, num_outputs=count, version=1)
        recorder: Any = evaluator.default()
        recorder.nodes.append(node)
        return list(node.outputs) if is_several else node.outputs[0]
