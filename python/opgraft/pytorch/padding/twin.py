"""A twin of a model that runs the model's exported program on padded tensors."""

import collections
import copy
import functools
import operator
from typing import Any

import onnx_ir as ir
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from opgraft.base.mappings import Inexact
from opgraft.base.op import loaded_ops
from opgraft.base.text import error_summary
from opgraft.pytorch.padding.rows import Count, Padded, Rows
from opgraft.pytorch.padding.rules import is_pointwise, rule_for
from opgraft.pytorch.padding.step import Step, varying_axis
from opgraft.pytorch.removal.calls import line_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_PADS = (torch.ops.aten.pad.default, torch.ops.aten.constant_pad_nd.default)


def is_filtering_detector(model: Any, exported: ir.Model) -> bool:
    """Whether padding is due unasked. Elsewhere a filter may save more work than it costs."""
    report = getattr(model, "graft_report", ())
    has_nms = any(each.grafted and each.op == "opgraft::nms" for each in report)
    return has_nms and any(node.op_type == "NonZero" for node in exported.graph)


def varying_lines(program: torch.export.ExportedProgram) -> list[str]:
    """Returns the model's lines at which a size starts to depend on data."""
    starts = (x for x in program.graph.nodes if _varies(x) and x.meta.get("unbacked_bindings"))
    return list(dict.fromkeys(map(line_of, starts)))


def _varies(node: torch.fx.Node) -> bool:
    try:
        return any(varying_axis(x) is not None for x in pytree.tree_leaves(node.meta.get("val")))
    except Inexact:
        return True


def padded_twin(model: Any, program: torch.export.ExportedProgram, packs: bool) -> torch.nn.Module:
    """Returns a module with the results of `model`, which drops unused rows only from those.

    With `packs`, the used rows of each result are first moved to the front, and the rest cleared.
    Its `forward` raises `Inexact` with the line of a call that cannot be padded.
    """
    signature = program.graph_signature
    if not isinstance(model, torch.nn.Module):
        raise Inexact(f"padding takes an nn.Module, got {type(model).__name__}")
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Inexact("the model writes to an argument or a buffer")
    graph = copy.deepcopy(program.graph)
    _forget_fill_lengths(graph)
    # This also drops the asserts on sizes, as the exporter does.
    graph.eliminate_dead_code(lambda node: node.op != "call_function")
    twin = copy.copy(model)
    # The program has the effects of the model's hooks already.
    hooks = [name for name in vars(model) if name.startswith(_HOOKS)]
    vars(twin).update({name: collections.OrderedDict() for name in hooks})

    def stored(spec: Any) -> Any:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            return operator.attrgetter(spec.target)(twin)
        return program.constants[spec.target]

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = iter(pytree.tree_leaves((args, kwargs)))
        inputs = [
            next(given) if spec.kind == InputKind.USER_INPUT else stored(spec)
            for spec in signature.input_specs
        ]
        results = _Interpreter(program.graph_module, graph).run(*inputs, enable_io_processing=False)
        used: dict[Rows, torch.Tensor] = {}
        leaves = [_trimmed(each, packs, used) for each in results]
        return pytree.tree_unflatten(leaves, program.call_spec.out_spec)

    vars(twin)["forward"] = functools.update_wrapper(forward, model.forward)
    return twin


def _forget_fill_lengths(graph: torch.fx.Graph) -> None:
    """`F.pad(x, (0, limit - len(x)))` has a fixed size, so its rule needs no such difference."""
    for node in (x for x in graph.nodes if x.target in _PADS and not _varies(x)):
        if _varies(node.args[0]):
            lengths = torch.fx.map_arg(
                node.args[1], lambda n: None if free_unbacked_symbols(n.meta["val"]) else n
            )
            node.update_arg(1, lengths)


def _trimmed(result: Any, packs: bool, used: dict[Rows, torch.Tensor]) -> Any:
    if not isinstance(result, Padded):
        return result.value if isinstance(result, Count) else result
    if packs:
        result = result.packed()
        is_index = result.data.is_signed() and not result.data.is_floating_point()
        data = result.filled(-1 if is_index else 0)
    else:
        data = result.values()
    if result.rows not in used:
        used[result.rows] = result.rows.is_used.nonzero().squeeze(1)
    return data.index_select(result.axis, used[result.rows])


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, graph: torch.fx.Graph) -> None:
        super().__init__(module, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self._rules = {name: x for op in loaded_ops() for name, x in op.padding_rules().items()}
        self._filters: dict[Any, Rows] = {}
        self._masks: dict[str, Any] = {}

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.op != "call_function" or node.target is operator.getitem:
            return super().run_node(node)
        # `boxes[scores > t]` and `scores[scores > t]` must get the same rows.
        if is_pointwise(node.target) and node.meta["val"].dtype == torch.bool:
            arguments = torch.fx.map_arg((node.args, node.kwargs), lambda x: [id(self.env[x])])
            if (key := repr((node.target, arguments))) not in self._masks:
                self._masks[key] = self._call(node)
            return self._masks[key]
        return self._call(node)

    def _call(self, node: torch.fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        leaves = pytree.tree_leaves((args, kwargs))
        if not _varies(node) and not any(isinstance(each, Padded | Count) for each in leaves):
            return super().run_node(node)
        try:
            with self._set_current_node(node):
                rule = rule_for(node.target, self._rules)
                return rule(Step(node, self._filters), *args, **kwargs)
        # PyTorch's own errors show a form of the call that the rule does not foresee.
        except (Inexact, AttributeError, IndexError, RuntimeError, TypeError) as error:
            reason = error_summary(error)
            name = getattr(node.target, "__name__", node.target)
            where = f" at {line}" if (line := line_of(node)) else ""
            raise Inexact(f"{name}{where} cannot be padded: {reason}") from error
