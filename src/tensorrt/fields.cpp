// Reads plugin fields of each type that TensorRT's ONNX parser or an application may pass.
#include "tensorrt/fields.h"

#include <opgraft/dtype.h>

#include <algorithm>

namespace opgraft::tensorrt {
namespace {

using Type = nv::PluginFieldType;

template <class Items, class Stored>
Items widen(const nv::PluginField& field) {
  Items items(field.length);
  for (size_t i = 0; i < items.size(); ++i) {
    Stored stored;
    memcpy(&stored, static_cast<const char*>(field.data) + i * sizeof stored, sizeof stored);
    items[i] = typename Items::value_type{stored};
  }
  return items;
}

// The terminating NUL is optional. The parser concatenates a list's strings, each with its NUL.
Texts read_texts(const nv::PluginField& field, bool is_list) {
  std::string_view rest(static_cast<const char*>(field.data), field.length);
  Texts texts;
  while (is_list ? !rest.empty() : texts.empty()) {
    const std::string_view text = rest.substr(0, rest.find('\0'));
    texts.emplace_back(text);
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
  }
  return texts;
}

Value read_field(const OpgraftOp& op, const nv::PluginField& field,
                 const OpgraftAttribute* wanted) {
  if (field.length < 0 || (field.length > 0 && !field.data)) {
    fail_in(op, "the field ", quote(field.name), " has length ", field.length, " but no data");
  }
  if (!wanted) return Integers{};  // The node reports the unknown name.
  if (wanted->kind == OPGRAFT_ATTR_WEIGHTS && field.type == field_type(*wanted)) {
    const auto* first = static_cast<const char*>(field.data);
    return Blob{wanted->dtype, {first, first + field.length * dtype_size(wanted->dtype)}};
  }
  switch (field.type) {
    case Type::kINT8:
      return widen<Integers, int8_t>(field);
    case Type::kINT16:
      return widen<Integers, int16_t>(field);
    case Type::kINT32:
      return widen<Integers, int32_t>(field);
    case Type::kINT64:
      return widen<Integers, int64_t>(field);
    case Type::kFLOAT32:
      return widen<Reals, float>(field);
    case Type::kFLOAT64:
      return widen<Reals, double>(field);
    case Type::kCHAR:
      return read_texts(field, wanted->is_list != 0);
    default:
      // Do not read the data. The parser also labels tensors of 1-byte elements as FLOAT16, so
      // reading could overrun the buffer.
      fail_in(op, wanted->name, " must be ", type_name(*wanted),
              ", got a field of PluginFieldType ", int(field.type));
  }
}

}  // namespace

nv::PluginFieldType field_type(const OpgraftAttribute& attribute) {
  switch (attribute.kind) {
    case OPGRAFT_ATTR_INT:
      return Type::kINT64;
    case OPGRAFT_ATTR_BOOL:
      return Type::kINT32;
    case OPGRAFT_ATTR_FLOAT:
      return Type::kFLOAT32;
    case OPGRAFT_ATTR_DOUBLE:
      return Type::kFLOAT64;
    case OPGRAFT_ATTR_WEIGHTS:
      if (attribute.dtype == OPGRAFT_FLOAT16) return Type::kFLOAT16;
      if (attribute.dtype == OPGRAFT_BFLOAT16) return Type::kBF16;
      if (attribute.dtype == OPGRAFT_INT8) return Type::kINT8;
      return attribute.dtype == OPGRAFT_INT32 ? Type::kINT32 : Type::kFLOAT32;
    default:
      return Type::kCHAR;
  }
}

Values read_fields(const OpgraftOp& op, const nv::PluginFieldCollection& fields,
                   const OpgraftAttribute* extra) {
  if (fields.nbFields > 0 && !fields.fields) fail_in(op, "the field collection has no fields");
  std::vector<const OpgraftAttribute*> known = fields_of(op);
  if (extra) known.push_back(extra);
  Values values;
  for (int i = 0; i < fields.nbFields; ++i) {
    const nv::PluginField& field = fields.fields[i];
    if (!field.name) fail_in(op, "field ", i, " has no name");
    const std::string name = field.name;
    const auto found = std::find_if(known.begin(), known.end(), [&](const OpgraftAttribute* each) {
      return each->name == name;
    });
    values[name] = read_field(op, field, found == known.end() ? nullptr : *found);
  }
  return values;
}

}  // namespace opgraft::tensorrt
