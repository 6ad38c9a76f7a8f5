"""Records in a model's metadata which ops and libraries it needs.

The record is only used in messages. No library is ever loaded because of it.
"""

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from opgraft.base.op import Op, OpName, find
from opgraft.graph.nodes import all_nodes, is_custom, is_onnx_runtimes_own, name_of, node_name

NEEDS_KEY = "opgraft.needs"
FORMAT_VERSION = 1


def used_ops(model: ir.Model) -> list[Op]:
    """Returns the loaded ops that the model uses."""
    names = sorted({name_of(node) for node in all_nodes(model) if is_custom(node)})
    return [op for name in names if (op := find(name))]


def foreign_nodes(model: ir.Model) -> list[ir.Node]:
    """Returns the nodes that run only with another project's library."""
    own = recorded_libraries(model)
    return [
        node
        for node in filter(is_custom, all_nodes(model))
        if not (find(name_of(node)) or name_of(node) in own or is_onnx_runtimes_own(node))
        and node.op_identifier() not in model.functions
    ]


def foreign_names(model: ir.Model) -> dict[str, list[str]]:
    """Returns the names of those nodes, by their type."""
    names: dict[str, list[str]] = {}
    for node in foreign_nodes(model):
        names.setdefault(name_of(node).qualified, []).append(node_name(node))
    return names


def as_record(files: Mapping[OpName, str]) -> list[dict[str, Any]]:
    return [{**name._asdict(), "library": file} for name, file in files.items()]


def from_record(ops: Any) -> dict[OpName, str]:
    return {OpName(op["domain"], op["name"], op["version"]): str(op["library"]) for op in ops}


def record_needs(model: ir.Model) -> None:
    """Updates the record, and keeps its entries for ops that are not loaded."""
    names = {name_of(node) for node in all_nodes(model) if is_custom(node)}
    files = recorded_libraries(model) | {op.name: op.library_path.name for op in used_ops(model)}
    ops = as_record({name: files[name] for name in sorted(names & files.keys())})
    model.metadata_props.pop(NEEDS_KEY, None)
    if ops:
        model.metadata_props[NEEDS_KEY] = json.dumps({"format": FORMAT_VERSION, "ops": ops})


def recorded_libraries(model: ir.Model) -> dict[OpName, str]:
    """The file that each op came from when the model was written, as far as the record says."""
    try:
        return from_record(json.loads(model.metadata_props[NEEDS_KEY])["ops"])
    except (KeyError, TypeError, ValueError):
        return {}
