"""A model's own functions, as opposed to the bodies of custom nodes."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.graph.bodies import BODY_DOMAIN
from opgraft.graph.nodes import all_nodes, name_of
from opgraft.op import find


def own_functions(model: ir.Model) -> list[ir.Function]:
    bodies = {
        node.op_identifier()
        for node in all_nodes(model)
        if "plugin_version" in node.attributes or find(name_of(node))
    }
    functions = model.functions.items()
    return [each for key, each in functions if key not in bodies and key[0] != BODY_DOMAIN]


def inline(model: ir.Model, is_chosen: Callable[[ir.Function], bool] | None = None) -> None:
    try:
        passes.InlinePass(is_chosen)(model)
    except (ir.passes.PassError, ValueError) as error:
        cause = error.__cause__ or error
        raise Error(f"the model's functions cannot be inlined: {cause}") from error
