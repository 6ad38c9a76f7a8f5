"""Finds all that keeps a model from one version of TensorRT, with no GPU and no TensorRT."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.op import find
from opgraft.graph.bodies import built_in_body, stored_body
from opgraft.graph.inference import Inference
from opgraft.graph.nodes import domain_of, is_custom, is_onnx_runtimes_own, label, name_of
from opgraft.graph.origins import SourceLine, source_line
from opgraft.graph.tensorrt.expansions import EXPANSIONS, EXPANSIONS_FOR_8_5
from opgraft.graph.tensorrt.support import limits, misreads, operators, refusals, sources
from opgraft.graph.tensorrt.support.alternatives import (
    ALTERNATIVES,
    GIVE_A_BODY,
    LOAD_PLUGIN,
    OWN_OP,
)
from opgraft.graph.tensorrt.support.conditions import always, type_name
from opgraft.graph.tensorrt.support.row import PREPARE, Effect, Row
from opgraft.graph.tensorrt.support.site import Site
from opgraft.graph.tensorrt.target import NEWEST, Target
from opgraft.graph.tensorrt.version import Version

ROWS = [*refusals.ROWS, *misreads.ROWS, *limits.ROWS]
# What a condition raises for an attribute that is missing, or of the wrong type or length.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_NOT_CHECKED = Row(
    "",
    always,
    "the node does not follow ONNX's schema, and was not fully checked",
    "run onnx.checker on the model",
    sources.Source("ONNX's schemas", NEWEST),
    "risk",
)


@dataclasses.dataclass(frozen=True)
class Blocker:
    node: ir.Node
    effect: Effect
    cause: str
    fix: str
    source: SourceLine | None
    """The line of the model's code that made the node, if the exporter recorded it."""
    evidence: str
    """Where the fact comes from."""
    is_confirmed: bool = True
    """False if the evidence is of another version, and is assumed to hold for the target too."""
    has_bundled_op: bool = False

    @property
    def is_removed_by_prepare(self) -> bool:
        return self.fix == PREPARE

    def __str__(self) -> str:
        where = f" at {self.source.file}:{self.source.line}" if self.source else ""
        return f"{label(self.node)} ({self.node.op_type}){where}: {self.cause} (fix: {self.fix})"


def find_blockers(model: ir.Model, target: Target | Version | str) -> list[Blocker]:
    """Returns what would still be refused, misread or cut short after `prepare`, in graph order.

    The model is not modified.
    """
    found = survey(model, target)
    return [each for each in found if each.effect != "risk" and not each.is_removed_by_prepare]


def survey(model: ir.Model, target: Target | Version | str) -> list[Blocker]:
    """As `find_blockers`, with the risks too, and with what `prepare` would remove."""
    walk = _Walk(model, Target.of(target))
    # A function that is called twice would otherwise be reported twice.
    return list(dict.fromkeys(walk.visit(model.graph, {}, {})))


class _Walk:
    def __init__(self, model: ir.Model, target: Target) -> None:
        self._model, self._target = model, target
        self._opset = model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))
        self._inference = Inference(model)
        self._open_bodies: list[ir.Graph | ir.Function] = []
        self._rows: dict[str, list[Row]] = collections.defaultdict(list)
        for row in filter(lambda row: row.holds_for(target), ROWS):
            for name in row.operators.split() or [""]:
                self._rows[name].append(row)

    def visit(
        self,
        graph: ir.Graph | ir.Function,
        outer_attributes: Mapping[str, Any],
        arguments: Mapping[ir.Value, ir.Value | None],
    ) -> Iterator[Blocker]:
        for node in self._inference.walk(graph):
            given = {
                name: outer_attributes.get(each.ref_attr_name or "")
                if each.is_ref()
                else each.value
                for name, each in node.attributes.items()
            }
            attributes = {name: value for name, value in given.items() if value is not None}
            site = Site(node, self._opset, self._inference, attributes, arguments)
            yield from self._of_custom(site) if is_custom(node) else self._of_standard(site)

    def _of_standard(self, site: Site) -> Iterator[Blocker]:
        node = site.node
        if domain_of(node) or not operators.has_operator(self._target, node.op_type):
            yield (missing := self._missing(node))
            if not missing.is_removed_by_prepare:
                return
        yield from self._of_types(site)
        for row in (*self._rows[node.op_type], *self._rows[""]):
            try:
                detail = row.when(site)
            except _MALFORMED:
                row, detail = _NOT_CHECKED, True
            if detail:
                yield self._blocker(node, row, detail)

    def _missing(self, node: ir.Node) -> Blocker:
        target, name = self._target, node.op_type
        fix = ALTERNATIVES.get(name, OWN_OP)
        if target.version.major == 8 and name in {**EXPANSIONS, **EXPANSIONS_FOR_8_5}:
            fix = PREPARE
        cause, source = "it lacks this operator", sources.OPERATOR_TABLE
        if target.is_rtx:
            source = sources.RTX
        elif not domain_of(node) and (added := operators.OPERATORS.get(name)):
            cause, source = f"{cause}, which {added.version} has", added.source
        return self._blocker(
            node, Row(name, always, cause, fix, source, has_bundled_op=name == "Unique")
        )

    def _of_types(self, site: Site) -> Iterator[Blocker]:
        """Reports a type where it enters the graph, and not at every node after that."""
        node = site.node
        inputs = [x for x in node.inputs if x is not None]
        inherited = {self._inference[x].dtype for x in inputs if x.producer() is not None}
        dtypes = {self._inference[x].dtype for x in (*inputs, *node.outputs)} - inherited
        lacking = [
            type_name(dtype)
            for dtype in dtypes
            if dtype is not None and not operators.has_type(self._target, dtype)
        ]
        if any(x.is_graph_input() and not isinstance(x.type, ir.TensorType | None) for x in inputs):
            lacking.append("for sequences or optionals")
        for name in sorted(lacking):
            fix = "use tensors of fp32, fp16, int32 or bool"
            yield self._blocker(
                node, Row("", always, "it has no type {}", fix, sources.OPERATOR_TABLE), name
            )

    def _of_custom(self, site: Site) -> Iterator[Blocker]:
        node, target = site.node, self._target
        op, body = find(name_of(node)), stored_body(self._model, node)
        if op is not None and not target.is_rtx:
            if "cuda" not in op.schema.devices:
                fix = "build its library with nvcc, or use `opgraft lower`"
                yield self._refused(node, f"{op.name} has no CUDA kernel", fix)
            elif body is not None and target.version.major == 10 and target.version < (10, 7):
                cause = "it builds the node's function body in place of the plugin"
                row = Row("", always, cause, PREPARE, sources.release_notes(10, 7), "risk")
                yield self._blocker(node, row)
            yield from self._of_types(site)
        elif op is not None:
            yield from self._of_lowered(site, body)
        elif body is not None:
            if target.version.major == 8:
                row = Row("", always, "it reads no functions", PREPARE, sources.PARSER_8)
                yield self._blocker(node, row)
            yield from self._of_body(site, body)
        elif not domain_of(node) and operators.has_operator(target, node.op_type):
            yield from self._of_standard(site)
        elif is_onnx_runtimes_own(node):
            fix = "give TensorRT the file from before ONNX Runtime optimised it"
            yield self._refused(node, "the node is one of ONNX Runtime's own", fix)
        elif target.is_rtx or node.op_type == "ATen":
            cause = "it lacks this operator" + ", and takes no plugins" * target.is_rtx
            yield self._refused(node, cause, "write it in standard ONNX")
        else:
            cause = "it lacks this operator, so it looks for a plugin of that name"
            row = Row("", always, cause, LOAD_PLUGIN, sources.PARSER_TO_11, "risk")
            yield self._blocker(node, row)

    def _of_lowered(self, site: Site, stored: ir.Function | None) -> Iterator[Blocker]:
        """TensorRT-RTX takes no plugins, so it gets the op's standard ONNX form."""
        node = site.node
        if stored is None and any(each.is_ref() for each in node.attributes.values()):
            return  # The form depends on the attributes, which `lower` resolves later.
        try:
            body = built_in_body(node, self._opset) if stored is None else stored
        except Error as error:
            yield self._refused(node, f"it takes no plugins, and {error}", "use the full TensorRT")
            return
        if body is None:
            yield self._refused(node, "it takes no plugins, and the op has no body", GIVE_A_BODY)
            return
        for inner in self._of_body(site, body):
            cause = f"the op's standard ONNX form has {inner.node.op_type}: {inner.cause}"
            yield dataclasses.replace(inner, node=node, cause=cause, source=source_line(node))

    def _of_body(self, site: Site, body: ir.Graph | ir.Function) -> Iterator[Blocker]:
        if body in self._open_bodies:
            return
        arguments = {formal: site.input(index) for index, formal in enumerate(body.inputs)}
        for formal, actual in arguments.items():
            self._inference.learn(formal, self._inference[actual])
        defaults = body.attributes.values() if isinstance(body, ir.Function) else ()
        attributes = {each.name: each.value for each in defaults} | dict(site.attributes)
        self._open_bodies.append(body)
        for inner in self.visit(body, attributes, arguments):
            yield dataclasses.replace(inner, source=inner.source or source_line(site.node))
        self._open_bodies.pop()

    def _refused(self, node: ir.Node, cause: str, fix: str) -> Blocker:
        source = sources.RTX if self._target.is_rtx else sources.OPERATOR_TABLE
        return self._blocker(node, Row("", always, cause, fix, source))

    def _blocker(self, node: ir.Node, row: Row, detail: object = "") -> Blocker:
        cause = re.sub(r"\bit\b", "TensorRT", row.cause, count=1).replace("{}", str(detail))
        source = sources.RTX if self._target.is_rtx else row.source
        is_confirmed = row.is_confirmed_for(self._target)
        return Blocker(
            node,
            row.effect,
            cause,
            row.fix,
            source_line(node),
            source.text,
            is_confirmed,
            row.has_bundled_op,
        )
