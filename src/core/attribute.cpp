// Validates attribute values and converts them between their accepted forms.
#include "core/attribute.h"

#include <opgraft/dtype.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/attribute_text.h"
#include "core/error.h"
#include "core/tensor.h"

namespace opgraft {
namespace {

constexpr OpgraftValue kEmpty{nullptr, 0};
constexpr OpgraftAttribute kOmittedInputs{
    sizeof(OpgraftAttribute), "omitted_inputs", OPGRAFT_ATTR_INT, 1, 0, 0, nullptr, &kEmpty};

template <class Items, class Test>
bool all_of(const Items& items, Test test) {
  return std::all_of(items.begin(), items.end(), test);
}

template <class Narrow>
bool fits(int64_t number) {
  return number >= std::numeric_limits<Narrow>::min() &&
         number <= std::numeric_limits<Narrow>::max();
}

size_t length(const Value& value) {
  return std::visit(
      [](const auto& list) -> size_t {
        if constexpr (std::is_same_v<decltype(list), const Blob&>) {
          return list.bytes.size() / std::max<int64_t>(dtype_size(list.dtype), 1);
        } else {
          return list.size();
        }
      },
      value);
}

const std::string* single_text(const Value& value) {
  const auto* texts = std::get_if<Texts>(&value);
  return texts && texts->size() == 1 ? &texts->front() : nullptr;
}

std::optional<Integers> as_integers(const Value& value) {
  if (const auto* integers = std::get_if<Integers>(&value)) return *integers;
  if (const std::string* text = single_text(value)) return parse_integers(*text);
  return length(value) == 0 ? std::optional(Integers{}) : std::nullopt;
}

std::optional<Reals> as_reals(const Value& value) {
  if (const auto* reals = std::get_if<Reals>(&value)) return *reals;
  if (const std::string* text = single_text(value)) return parse_reals(*text);
  const auto integers = as_integers(value);
  return integers ? std::optional(Reals(integers->begin(), integers->end())) : std::nullopt;
}

std::optional<Texts> as_texts(const Value& value, bool is_list) {
  const std::string* text = single_text(value);
  if (is_list && text && text->rfind('[', 0) == 0) return parse_texts(*text);
  if (const auto* texts = std::get_if<Texts>(&value)) return *texts;
  return length(value) == 0 ? std::optional(Texts{}) : std::nullopt;
}

template <class T, class Items>
std::optional<Blob> pack(const std::optional<Items>& items) {
  if (!items) return std::nullopt;
  Blob blob{dtype_of<T>(), std::string(items->size() * sizeof(T), '\0')};
  for (size_t i = 0; i < items->size(); ++i) {
    T element{};
    if constexpr (std::is_integral_v<T>) {
      if (!fits<T>((*items)[i])) return std::nullopt;
      element = T((*items)[i]);
    } else {
      element = float((*items)[i]);
    }
    memcpy(&blob.bytes[i * sizeof(T)], &element, sizeof(T));
  }
  return blob;
}

std::optional<Blob> as_blob(const Value& value, int32_t dtype) {
  if (const auto* blob = std::get_if<Blob>(&value)) {
    const bool is_valid = blob->dtype == dtype && blob->bytes.size() % dtype_size(dtype) == 0;
    return is_valid ? std::optional(*blob) : std::nullopt;
  }
  if (dtype == OPGRAFT_INT8) return pack<int8_t>(as_integers(value));
  if (dtype == OPGRAFT_INT32) return pack<int32_t>(as_integers(value));
  if (dtype == OPGRAFT_FLOAT16) return pack<half>(as_reals(value));
  if (dtype == OPGRAFT_BFLOAT16) return pack<bfloat16>(as_reals(value));
  return pack<float>(as_reals(value));
}

std::optional<Value> convert(const OpgraftAttribute& attribute, const Value& value) {
  switch (attribute.kind) {
    case OPGRAFT_ATTR_INT:
      return as_integers(value);
    case OPGRAFT_ATTR_BOOL: {
      auto flags = as_integers(value);
      if (flags && all_of(*flags, [](int64_t flag) { return flag == 0 || flag == 1; }))
        return flags;
      return std::nullopt;
    }
    case OPGRAFT_ATTR_FLOAT: {
      auto reals = as_reals(value);
      if (!reals) return std::nullopt;
      for (double& real : *reals) real = float(real);
      return reals;
    }
    case OPGRAFT_ATTR_DOUBLE:
      return as_reals(value);
    case OPGRAFT_ATTR_WEIGHTS:
      return as_blob(value, attribute.dtype);
    default: {
      auto texts = as_texts(value, attribute.is_list != 0);
      const auto is_allowed = [&](const std::string& text) {
        if (attribute.kind == OPGRAFT_ATTR_STRING) return text.find('\0') == std::string::npos;
        return std::count(attribute.choices, attribute.choices + attribute.num_choices, text) > 0;
      };
      if (texts && all_of(*texts, is_allowed)) return texts;
      return std::nullopt;
    }
  }
}

void require_within_limits(const OpgraftAttribute& attribute, const Value& value) {
  if (attribute.kind == OPGRAFT_ATTR_WEIGHTS) return;
  size_t bytes = 0;
  if (const auto* texts = std::get_if<Texts>(&value)) {
    for (const std::string& text : *texts) bytes += text.size();
  }
  if (length(value) > size_t{1} << 22 || bytes > size_t{1} << 27) {
    fail(attribute.name, " must have at most 2^22 items and 2^27 bytes of text, got ",
         length(value), " and ", bytes);
  }
}

}  // namespace

std::vector<const OpgraftAttribute*> fields_of(const OpgraftOp& op) {
  std::vector<const OpgraftAttribute*> fields(op.attributes, op.attributes + op.num_attributes);
  const auto is_optional = [](const OpgraftArgument* x) { return x->flags & OPGRAFT_OPTIONAL; };
  if (std::any_of(op.inputs, op.inputs + op.num_inputs - 1, is_optional)) {
    fields.push_back(&kOmittedInputs);
  }
  return fields;
}

std::string type_name(const OpgraftAttribute& attribute) {
  if (attribute.kind == OPGRAFT_ATTR_WEIGHTS) return dtype_name(attribute.dtype) + " weights";
  Texts choices;
  for (int i = 0; i < attribute.num_choices; ++i) choices.push_back(quote(attribute.choices[i]));
  const std::map<int32_t, std::string> names = {
      {OPGRAFT_ATTR_INT, "int"},       {OPGRAFT_ATTR_BOOL, "bool"},
      {OPGRAFT_ATTR_FLOAT, "float"},   {OPGRAFT_ATTR_DOUBLE, "double"},
      {OPGRAFT_ATTR_STRING, "string"}, {OPGRAFT_ATTR_ENUM, join(choices, ", ", " or ")}};
  return (attribute.is_list ? "a list of " : "") + names.at(attribute.kind);
}

Value default_of(const OpgraftAttribute& attribute) {
  if (!attribute.default_value) fail(attribute.name, " must be given, as ", type_name(attribute));
  const auto [items, count] = *attribute.default_value;
  if (attribute.kind == OPGRAFT_ATTR_STRING) {
    const auto* texts = static_cast<const char* const*>(items);
    return Texts(texts, texts + count);
  }
  if (attribute.kind == OPGRAFT_ATTR_FLOAT || attribute.kind == OPGRAFT_ATTR_DOUBLE) {
    const auto* reals = static_cast<const double*>(items);
    return Reals(reals, reals + count);
  }
  const auto* integers = static_cast<const int64_t*>(items);
  if (attribute.kind != OPGRAFT_ATTR_ENUM) return Integers(integers, integers + count);
  Texts names;
  for (int64_t i = 0; i < count; ++i) names.emplace_back(attribute.choices[integers[i]]);
  return names;
}

Value canonical(const OpgraftAttribute& attribute, const Value& value) {
  require_within_limits(attribute, value);
  std::optional<Value> converted = convert(attribute, value);
  if (converted) require_within_limits(attribute, *converted);
  if (!converted || (!attribute.is_list && length(*converted) != 1)) {
    fail(attribute.name, " must be ", type_name(attribute), ", got ", describe(value));
  }
  return std::move(*converted);
}

Value portable(const OpgraftAttribute& attribute, const Value& value) {
  bool round_trips = length(value) > 0;
  if (const auto* integers = std::get_if<Integers>(&value)) {
    round_trips = round_trips && all_of(*integers, fits<int32_t>);
  } else if (const auto* reals = std::get_if<Reals>(&value)) {
    round_trips =
        round_trips && all_of(*reals, [](double x) { return float(x) == x || std::isnan(x); });
  } else if (std::holds_alternative<Texts>(value)) {
    round_trips = !attribute.is_list;
  }
  return round_trips ? value : Texts{to_text(value, attribute.is_list != 0)};
}

std::string describe(const Value& value) {
  if (const auto* blob = std::get_if<Blob>(&value)) {
    return concat(length(value), " values of ", dtype_name(blob->dtype));
  }
  if (const std::string* text = single_text(value)) return quote(*text);
  if (length(value) > 8) return concat("a list of ", length(value));
  if (const auto* texts = std::get_if<Texts>(&value)) {
    Texts shown;
    for (const std::string& text : *texts) shown.push_back(quote(text));
    return concat("[", join(shown, ","), "]");
  }
  std::string text = to_text(value, length(value) != 1);
  // Append ".0" to a whole float, or "must be int, got 2" would make no sense to the reader.
  const bool looks_whole = text.find_first_not_of("-0123456789") == std::string::npos;
  return std::holds_alternative<Reals>(value) && looks_whole ? text + ".0" : text;
}

}  // namespace opgraft
