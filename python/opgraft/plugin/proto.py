"""Parses the fields of a protobuf message: scalars, strings and bytes, repeated or not."""

import ast
import re
from collections import deque

from opgraft._core import Error
from opgraft.plugin.field import TYPES, Field

MAX_FIELDS = 100

_TOKEN = re.compile(
    r"""\s+ | //[^\n]* | /\*.*?(?:\*/|\Z)
    | (?P<kept> "(?:[^"\\\n]|\\.)*"? | '(?:[^'\\\n]|\\.)*'? | [\w.+-]+ | . )""",
    re.VERBOSE | re.DOTALL,
)
_LABELS = ("optional", "required", "repeated")
_OPTIONS_WITHOUT_EFFECT = ("packed", "deprecated", "json_name")


class _Tokens:
    def __init__(self, text: str) -> None:
        self._text = text
        self._rest = deque(match for match in _TOKEN.finditer(text) if match["kept"])
        self._position = 0

    def peek(self) -> str:
        return self._rest[0][0] if self._rest else ""

    def take(self, pattern: str, expected: str) -> str:
        token = self.peek()
        if self._rest:
            self._position = self._rest.popleft().start()
        if not re.fullmatch(pattern, token):
            raise self.error(f"expected {expected}, got {repr(token[:40]) if token else 'the end'}")
        return token

    def skip(self, token: str) -> bool:
        return self.peek() == token and bool(self.take(re.escape(token), token))

    def error(self, problem: str) -> Error:
        line = self._text.count("\n", 0, self._position) + 1
        return Error(f"proto, line {line}: {problem}")


def parse_proto(text: str) -> list[Field]:
    tokens = _Tokens(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    fields: list[Field] = []
    while tokens.peek():
        if tokens.skip(";"):
            continue
        field = _parse_field(tokens)
        for other in fields:
            if other.number == field.number or other.accessors & field.accessors:
                raise tokens.error(f"{field.name} clashes with {other.name} in name or number")
        if len(fields) == MAX_FIELDS:
            raise tokens.error(f"a plugin has at most {MAX_FIELDS} fields")
        fields.append(field)
    return fields


def _parse_field(tokens: _Tokens) -> Field:
    label = next((each for each in _LABELS if tokens.skip(each)), "")
    kind = tokens.take("|".join(TYPES), "a scalar type, string or bytes")
    name = tokens.take(r"[A-Za-z_][A-Za-z0-9_]{0,199}", "a field's name")
    if name in ("self", "network", "inputs", "outputs"):
        raise tokens.error(f"add_to_network cannot be given a field that is called {name}")
    tokens.take("=", "'='")
    number = int(tokens.take("[1-9][0-9]{0,8}", "a field's number"))
    field = Field(name, kind, number, label)
    if tokens.skip("["):
        _parse_option(tokens, field)
        while tokens.take(r"[,\]]", "',' or ']'") == ",":
            _parse_option(tokens, field)
    tokens.take(";", "';'")
    return field


def _parse_option(tokens: _Tokens, field: Field) -> None:
    known = _OPTIONS_WITHOUT_EFFECT if field.is_repeated else ("default", *_OPTIONS_WITHOUT_EFFECT)
    option = tokens.take("|".join(known), f"one of the options {', '.join(known)}")
    tokens.take("=", "'='")
    literal = tokens.take(".+", "a value")
    if option == "default":
        try:
            field.default = field.stored_item(_literal_value(field.kind, literal))
        except (Error, SyntaxError, ValueError) as error:
            problem = f"the default of {field.name} must be {field.kind}, got {literal[:40]}"
            raise tokens.error(problem) from error


def _literal_value(kind: str, literal: str) -> object:
    if kind in ("string", "bytes"):
        # Python's bytes have protobuf's escapes, but must be spelled in ASCII.
        escaped = literal.encode().decode("ascii", "backslashreplace")
        value = ast.literal_eval(f"b{escaped}")
        return value.decode() if kind == "string" else value
    if kind == "bool":
        return ["false", "true"].index(literal)
    if kind in ("float", "double"):
        return float(literal)
    return int(literal, 8 if re.fullmatch("-?0[0-7]+", literal) else 0)
