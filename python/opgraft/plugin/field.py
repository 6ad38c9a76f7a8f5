"""A field of a plugin's message, and the attribute that carries it."""

import dataclasses
import keyword
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opgraft._core import Error

# Each protobuf type's C++ type.
TYPES = {
    **dict.fromkeys(("int32", "sint32", "sfixed32"), "int32_t"),
    **dict.fromkeys(("int64", "sint64", "sfixed64"), "int64_t"),
    **dict.fromkeys(("uint32", "fixed32"), "uint32_t"),
    **dict.fromkeys(("uint64", "fixed64"), "uint64_t"),
    **dict.fromkeys(("string", "bytes"), "std::string"),
    **{name: name for name in ("bool", "float", "double")},
}
GIVEN_FIELDS = "given_fields"
EXAMPLE_SHAPES = "example_shapes"

_RANGES = {
    "bool": range(2),
    "int32_t": range(-(2**31), 2**31),
    "int64_t": range(-(2**63), 2**63),
    "uint32_t": range(2**32),
    "uint64_t": range(2**64),
}
_TAKEN_ATTRIBUTES = re.compile(
    rf"{GIVEN_FIELDS}|{EXAMPLE_SHAPES}|(in|out)put\d+|omitted_inputs|opgraft_state"
    r"|plugin_(namespace|version)|tensorrt_plugin_.*|keys"
)
_CPP_KEYWORDS = re.compile(
    "alignas|alignof|and|asm|auto|bitand|bitor|bool|break|case|catch|char|class|compl|concept|const"
    "|constexpr|continue|decltype|default|delete|do|double|else|enum|explicit|export|extern|false"
    "|float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|not|nullptr|operator"
    "|or|private|protected|public|register|requires|return|short|signed|sizeof|static|struct|switch"
    "|template|this|throw|true|try|typedef|typeid|typename|union|unsigned|using|virtual|void"
    "|volatile|while|xor"
)


@dataclasses.dataclass
class Field:
    name: str
    kind: str
    number: int
    label: str = ""
    default: Any = None
    """The default as the attribute stores it. None means zero or empty."""

    @property
    def is_repeated(self) -> bool:
        return self.label == "repeated"

    @property
    def accessor(self) -> str:
        """The name of the field's C++ accessor, as protoc would generate it."""
        name = self.name.lower()
        return f"{name}_" if _CPP_KEYWORDS.fullmatch(name) else name

    @property
    def accessors(self) -> set[str]:
        second = f"{self.accessor}_size" if self.is_repeated else f"has_{self.accessor}"
        return {self.accessor, second, self.attribute}

    @property
    def attribute(self) -> str:
        is_taken = keyword.iskeyword(self.name) or _TAKEN_ATTRIBUTES.fullmatch(self.name)
        return f"{self.name}_" if is_taken else self.name

    def stored(self, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if not self.is_repeated:
            return self.stored_item(value)
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise Error(f"the field {self.name} must be a list of {self.kind}, got {value!r:.80}")
        return [self.stored_item(item) for item in value]

    def stored_item(self, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        allowed = _RANGES.get(TYPES[self.kind])
        if allowed and isinstance(value, int) and int(value) in allowed:
            return bool(value) if self.kind == "bool" else (value + 2**63) % 2**64 - 2**63
        if self.kind in ("float", "double") and isinstance(value, numbers.Real):
            return float(value)
        if self.kind == "bytes" and isinstance(value, bytes | bytearray):
            return value.hex()
        if self.kind == "string" and isinstance(value, str):
            if re.search("[\0\ud800-\udfff]", value):
                raise Error(f"the field {self.name} must be text without NUL; bytes can hold any")
            return value
        raise Error(f"the field {self.name} must be {self.kind}, got {value!r:.80}")


def as_attributes(fields: Sequence[Field], values: Mapping[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields]
    if unknown := [name for name in values if name not in names]:
        raise Error(f"the proto has the fields ({', '.join(names)}), got {unknown[0]!r}")
    given = [field for field in fields if values.get(field.name) is not None]
    for field in fields:
        if field.label == "required" and field not in given:
            raise Error(f"the field {field.name} is required")
    attributes = {field.attribute: field.stored(values[field.name]) for field in given}
    return {**attributes, GIVEN_FIELDS: [field.number for field in given]}
