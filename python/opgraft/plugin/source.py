"""Generates the op definition that holds a plugin's snippets."""

import math
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template

import torch

from opgraft.base.jit.recipe import c_string
from opgraft.plugin.field import EXAMPLE_SHAPES, GIVEN_FIELDS, TYPES, Field
from opgraft.plugin.form import CPP_TYPES, ELEMENTS, Form
from opgraft.plugin.spec import PluginSpec

SNIPPETS = ("forward", "setup", "members", "extra_src", "shape")
_BACK_TO_OWN_LINES = "#line opgraft"

_OWN_RULE = Template("""\
    using namespace opgraft;
    const Message msg(*this);
    snippet::List<Shape> output_shapes("output_shapes", Shapes($count));
    [&] {$shape    }();
    return output_shapes;""")
_EXAMPLE_RULE = Template(
    "    return opgraft::snippet::example_rule(r, input_shapes, example_shapes, $count);"
)


def generate(plugin: PluginSpec, fields: Sequence[Field], form: Form, file_name: str) -> str:
    snippets = {name: _located(plugin, name) for name in SNIPPETS}
    rule = _OWN_RULE if plugin.shape else _EXAMPLE_RULE
    template = Template((resources.files(__package__) / "template.cpp.in").read_text())
    text = template.substitute(
        **snippets,
        **_message(fields),
        **_arguments(form),
        torch_version=torch.__version__,
        has_state=str(bool(plugin.members or plugin.setup)).lower(),
        dtypes=", ".join(ELEMENTS[dtype][1] for dtype in plugin.dtypes),
        op_name=f'"{plugin.op_name(form).qualified}"',
        rule=rule.substitute(shape=snippets["shape"], count=len(form.outputs)),
    )
    return "\n".join(
        f'#line {number + 1} "{file_name}"' if line == _BACK_TO_OWN_LINES else line
        for number, line in enumerate(text.split("\n"), 1)
    )


def snippet_text(plugin: PluginSpec, name: str) -> str:
    return re.sub(r"\r\n?", "\n", getattr(plugin, name) or "").removeprefix("\ufeff")


def _located(plugin: PluginSpec, name: str) -> str:
    """Wraps a snippet in #line directives, so that errors count lines from the snippet's start."""
    text = snippet_text(plugin, name)
    return f'\n#line 1 "{plugin.name}.{name}"\n{text}\n{_BACK_TO_OWN_LINES}\n' if text else "\n"


def _lines(lines: Iterable[str], indent: int = 2) -> str:
    return "\n".join(" " * indent + line for line in lines)


def _message(fields: Sequence[Field]) -> dict[str, str]:
    members = {field.attribute: f"field{field.number}" for field in fields}
    members |= {GIVEN_FIELDS: GIVEN_FIELDS, EXAMPLE_SHAPES: EXAMPLE_SHAPES}
    initializers = [f"opgraft_given(stored.{GIVEN_FIELDS})"]
    initializers += [f"opgraft_field{field.number}({_converted(field)})" for field in fields]
    return {
        "attributes": _lines(map(_attribute, fields)),
        "initializers": ",\n        ".join(initializers),
        "accessors": _lines(line for field in fields for line in _accessors(field)),
        "values": _lines(f"{_value_type(each)} opgraft_field{each.number};" for each in fields),
        "attribute_schema": _lines(
            (f'.attr("{name}", &Attributes::{member})' for name, member in members.items()),
            indent=10,
        ),
    }


def _attribute(field: Field) -> str:
    item = "int64_t" if "int" in TYPES[field.kind] else TYPES[field.kind]
    whole = f"std::vector<{item}>" if field.is_repeated else item
    return f"{whole} field{field.number} = {_literal(field.default)};  // {field.name}"


def _literal(value: object) -> str:
    if isinstance(value, str):
        return c_string(value)
    if isinstance(value, float):
        special = {math.inf: "INFINITY", -math.inf: "-INFINITY"}
        return "NAN" if math.isnan(value) else special.get(value, repr(value))
    if isinstance(value, int):
        return "INT64_MIN" if value == -(2**63) else str(value).lower()
    return "{}"


def _value_type(field: Field) -> str:
    item = TYPES[field.kind]
    return f"opgraft::snippet::List<{item}>" if field.is_repeated else item


def _converted(field: Field) -> str:
    stored = f"stored.field{field.number}"
    if not field.is_repeated:
        return f"opgraft::snippet::from_hex({stored})" if field.kind == "bytes" else stored
    function = "repeated_bytes" if field.kind == "bytes" else f"repeated<{TYPES[field.kind]}>"
    return f'opgraft::snippet::{function}("the field {field.name}", {stored})'


def _accessors(field: Field) -> list[str]:
    name, value = field.accessor, f"opgraft_field{field.number}"
    item = "const std::string&" if TYPES[field.kind] == "std::string" else TYPES[field.kind]
    if not field.is_repeated:
        return [
            f"{item} {name}() const {{ return {value}; }}",
            f"bool has_{name}() const {{ return opgraft_has({field.number}); }}",
        ]
    return [
        f"const {_value_type(field)}& {name}() const {{ return {value}; }}",
        f"{item} {name}(int index) const {{ return {value}[index]; }}",
        f"int {name}_size() const {{ return {value}.size(); }}",
    ]


def _arguments(form: Form) -> dict[str, str]:
    inputs = {f"input{i}": f"In<{CPP_TYPES[code]}>" for i, code in enumerate(form.inputs)}
    outputs = {f"output{i}": f"Out<{CPP_TYPES[code]}>" for i, code in enumerate(form.outputs)}
    shape_type = "Shape" if inputs else "Shapes"
    inputs = inputs or {"inputs": "std::vector<In<T>>"}
    views = inputs | outputs
    return {
        "input_names": ", ".join(f'"{name}"' for name in inputs),
        "output_names": ", ".join(f'"{name}"' for name in outputs),
        "shape_parameters": ", ".join(f"const {shape_type}& {name}" for name in inputs),
        "shape_arguments": ", ".join(inputs),
        "view_parameters": ", ".join(f"{view} {name}" for name, view in views.items()),
        "view_arguments": ", ".join(views),
    }
