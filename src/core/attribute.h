// Attribute values, on their way from a runtime to an op and back.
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
struct Blob {
  int32_t dtype = 0;
  std::string bytes;
};

// A scalar is a list of one: TensorRT does not tell them apart.
using Value = std::variant<Integers, Reals, Texts, Blob>;
using Values = std::map<std::string, Value>;

// What a node or a plugin can be given: the op's attributes, then `omitted_inputs` if it applies.
std::vector<const OpgraftAttribute*> fields_of(const OpgraftOp& op);

// "a list of int", say.
std::string type_name(const OpgraftAttribute& attribute);

Value default_of(const OpgraftAttribute& attribute);

// Any spelling of a value, as the one form that its attribute has; enums are Texts. Throws an
// error that says what was expected and what came.
Value canonical(const OpgraftAttribute& attribute, const Value& value);

// A canonical value as an ONNX node holds it: plain where every runtime reads that back exactly,
// otherwise as one text.
Value portable(const OpgraftAttribute& attribute, const Value& value);

// For messages; long values are cut.
std::string describe(const Value& value);

}  // namespace opgraft
