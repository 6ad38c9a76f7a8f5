"""Finds and inlines a model's own functions, as opposed to the bodies of custom nodes."""

import contextlib
import itertools
from collections.abc import Callable

import onnx.defs
import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.base.op import find
from opgraft.graph.bodies import BODY_DOMAIN
from opgraft.graph.edits import Editor
from opgraft.graph.nodes import all_nodes, name_of


def own_functions(model: ir.Model) -> list[ir.Function]:
    bodies = {
        node.op_identifier()
        for node in all_nodes(model)
        if "plugin_version" in node.attributes or find(name_of(node))
    }
    functions = model.functions.items()
    return [each for key, each in functions if key not in bodies and key[0] != BODY_DOMAIN]


def inline(model: ir.Model, is_chosen: Callable[[ir.Function], bool] = lambda _: True) -> None:
    calls = itertools.count()
    names: dict[ir.Node | ir.Value, str | None] = {}

    def prepare(function: ir.Function) -> bool:
        """Renames each call's nodes, since the inliner resolves name clashes in quadratic time."""
        if not is_chosen(function):
            return False
        _adopt_opsets(model, function)
        prefix = f"{function.name}_{next(calls)}"
        for node in ir.traversal.RecursiveGraphIterator(function):
            node.name = f"{prefix}/{names.setdefault(node, node.name) or node.op_type}"
            for value in filter(lambda value: value.name, node.outputs):
                value.name = f"{prefix}/{names.setdefault(value, value.name)}"
        return True

    _name_omitted_outputs(model)
    try:
        passes.InlinePass(prepare)(model)
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        cause = error.__cause__ or error
        raise Error(f"the model's functions cannot be inlined: {cause}") from error


def _name_omitted_outputs(model: ir.Model) -> None:
    """The inliner gives a function's result the name of the call's output, even an empty one."""
    calls = (node for node in all_nodes(model) if node.op_identifier() in model.functions)
    if omitted := [value for node in calls for value in node.outputs if value.name == ""]:
        editor = Editor(model)
        for value in omitted:
            value.name = editor.fresh_name("omitted")


def _adopt_opsets(model: ir.Model, function: ir.Function) -> None:
    """Gives the function each of the model's opsets under which its nodes mean the same."""
    for domain, own in function.opset_imports.items():
        if (wanted := model.opset_imports.get(domain, own)) == own:
            continue
        types = {node.op_type for node in function.all_nodes() if node.domain == domain}
        with contextlib.suppress(onnx.defs.SchemaError):  # The inliner then refuses the function.
            if all(_revision(x, domain, own) == _revision(x, domain, wanted) for x in types):
                function.opset_imports[domain] = wanted


def _revision(op_type: str, domain: str, opset: int) -> int:
    return int(onnx.defs.get_schema(op_type, opset, domain).since_version)
