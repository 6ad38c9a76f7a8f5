// Attribute values in the form that all runtimes share, with their validation and conversion.
#pragma once

#include <opgraft/abi.h>

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace opgraft {

using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;
using Texts = std::vector<std::string>;
// The raw elements of a weights attribute.
struct Blob {
  int32_t dtype = 0;
  std::string bytes;
};

// A scalar is stored as a list of one item, because TensorRT does not distinguish the two.
using Value = std::variant<Integers, Reals, Texts, Blob>;
using Values = std::map<std::string, Value>;

// The fields that a node or a plugin accepts: the op's attributes, followed by `omitted_inputs` if
// an optional input can be skipped before a later input.
std::vector<const OpgraftAttribute*> fields_of(const OpgraftOp& op);

// The attribute's type for messages, such as "a list of int".
std::string type_name(const OpgraftAttribute& attribute);

// Throws if the attribute has no default.
Value default_of(const OpgraftAttribute& attribute);

// Converts any accepted form of a value to the attribute's canonical form, in which enums are
// Texts. If that fails, it throws an error that gives the expected type and the actual value.
Value canonical(const OpgraftAttribute& attribute, const Value& value);

// Converts a canonical value to the form stored in an ONNX node. It is unchanged if every runtime
// reads it back exactly, and is otherwise encoded as one string.
Value portable(const OpgraftAttribute& attribute, const Value& value);

// Formats a value for an error message, and abbreviates long ones.
std::string describe(const Value& value);

}  // namespace opgraft
