"""Finds and inlines a model's own functions, as opposed to the bodies of custom nodes."""

import itertools
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.base.op import find
from opgraft.graph.bodies import BODY_DOMAIN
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
        prefix = f"{function.name}_{next(calls)}"
        for node in ir.traversal.RecursiveGraphIterator(function):
            node.name = f"{prefix}/{names.setdefault(node, node.name) or node.op_type}"
            for value in filter(lambda value: value.name, node.outputs):
                value.name = f"{prefix}/{names.setdefault(value, value.name)}"
        return True

    try:
        passes.InlinePass(prepare)(model)
    except (ir.passes.PassError, RuntimeError, ValueError) as error:
        cause = error.__cause__ or error
        raise Error(f"the model's functions cannot be inlined: {cause}") from error
