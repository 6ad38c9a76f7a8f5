"""Rewrites a model so that the ONNX parser of one version of TensorRT reads it correctly."""

import dataclasses

import onnx_ir as ir
from onnx_ir.passes import common as passes

from opgraft._core import Error
from opgraft.base.op import Op, find
from opgraft.graph.bodies import stored_body
from opgraft.graph.edits import gc_paused
from opgraft.graph.functions import inline
from opgraft.graph.int32_biases import dequantize_biases
from opgraft.graph.needs import recorded_libraries
from opgraft.graph.nodes import TENSORRT8_TYPES, all_nodes, is_custom, name_of, plugin_name_of
from opgraft.graph.plugin_domain import restore_domains
from opgraft.graph.precision import reduce_precision
from opgraft.graph.tensorrt.aliases import alias_notes
from opgraft.graph.tensorrt.bundled_ops import graft_blockers
from opgraft.graph.tensorrt.misread import spell_out_attributes
from opgraft.graph.tensorrt.older_opset import convert_standard_nodes
from opgraft.graph.tensorrt.plugins8 import convert_plugin_nodes
from opgraft.graph.tensorrt.refused import rewrite_refused_forms
from opgraft.graph.tensorrt.target import Target
from opgraft.graph.tensorrt.types8 import check_types, fold_weight_casts
from opgraft.graph.tensorrt.types10 import check_plugin_types
from opgraft.graph.tensorrt.version import Version


@dataclasses.dataclass(frozen=True)
class Prepared:
    ops: list[Op]
    """The ops that become plugins."""
    notes: list[str]


@gc_paused()
def prepare(model: ir.Model, version: Version, precision: str | None = None) -> Prepared:
    """Changes the model in place. The result is for TensorRT only.

    It raises for some of what that version cannot take. `find_blockers` then names the rest.
    """
    if precision == "bf16" and version.major == 8:
        raise Error(f"{version} has no bf16: use fp16")
    restore_domains(model)  # The op's library may have been loaded after the model.
    if precision:
        dequantize_biases(model)  # They are then narrowed like any other weights.
        reduce_precision(model, precision)
    grafted = graft_blockers(model, Target(version))
    custom = [node for node in all_nodes(model) if is_custom(node)]
    if version.major > 8 and any(TENSORRT8_TYPES in node.attributes for node in custom):
        raise Error(f"the model has been prepared for TensorRT 8, so {version} cannot take it")
    names = sorted({name for node in custom for name in (name_of(node), plugin_name_of(node))})
    ops = [op for name in names if (op := find(name))]
    for op in ops:
        # Before 10.7 the parser prefers a function to a plugin.
        model.functions.pop((op.name.domain, op.name.name, ""), None)
    passes.RemoveUnusedFunctionsPass()(model)
    notes = _bodies_in_use(model) + alias_notes(version, ops)
    notes += [f"{x.label} ({x.node.op_type}) is written {x.detail}" for x in grafted]

    if version.major == 8:
        inline(model)  # Its parser reads no functions.
    rewrite_refused_forms(model)
    if version.major == 8:
        passes.RemoveUnusedNodesPass()(model)
        passes.TopologicalSortPass()(model)
        notes += check_types(model, version)
        fold_weight_casts(model)
        convert_plugin_nodes(model, version)
        convert_standard_nodes(model, version)
        passes.RemoveUnusedOpsetsPass()(model)
    else:
        check_plugin_types(model, version, ops)
    spell_out_attributes(model)
    return Prepared(ops, notes)


def _bodies_in_use(model: ir.Model) -> list[str]:
    recorded = recorded_libraries(model)
    names = {name_of(node) for node in all_nodes(model) if stored_body(model, node) is not None}
    return [
        f"{name} is not loaded, so its function body stays; for the plugin, load {recorded[name]}"
        for name in sorted(names & recorded.keys())
    ]
