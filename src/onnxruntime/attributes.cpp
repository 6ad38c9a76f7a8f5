// Reads attributes by trying each type in turn, since API version 17 cannot report their types.
#include "onnxruntime/attributes.h"

namespace opgraft::ort {
namespace {

constexpr const char* kListHint = R"(write a list of strings as one string, ["a","b"])";

// Some versions include the terminating NUL in a string's length, and some do not.
Texts text_of(const std::vector<char>& characters) {
  std::string text(characters.begin(), characters.end());
  if (!text.empty() && text.back() == '\0') text.pop_back();
  return {text};
}

template <class Item, class Function>
std::optional<std::vector<Item>> read_array(Api api, Slot<Function> slot, const KernelInfo* info,
                                            const char* name) {
  size_t count = 0;
  if (api.try_call(slot, info, name, nullptr, &count)) return std::nullopt;
  std::vector<Item> items(count);
  if (count > 0) api.call(slot, info, name, items.data(), &count);
  return items;
}

std::optional<Value> read_from_kernel(Api api, const KernelInfo* info, const char* name) {
  int64_t integer = 0;
  const auto error = api.try_call(kGetInt, info, name, &integer);
  if (!error) return Integers{integer};
  // Only the error message distinguishes an absent attribute from one of another type.
  if (error->find("No attribute with") != std::string::npos) return std::nullopt;
  if (float real = 0; !api.try_call(kGetFloat, info, name, &real)) return Reals{real};
  if (const auto text = read_array<char>(api, kGetString, info, name)) return text_of(*text);
  if (TensorValue* value = nullptr;
      !api.try_call(kGetTensor, info, name, api.get<Allocator*>(kGetDefaultAllocator), &value)) {
    const auto owned = api.own(kReleaseValue, value);
    const OpgraftTensor tensor = api.tensor(value);
    const auto* first = static_cast<const char*>(tensor.data);
    return Blob{tensor.dtype, {first, first + byte_size(tensor)}};
  }
  const auto reals = read_array<float>(api, kGetFloats, info, name);
  if (reals && !reals->empty()) return Reals(reals->begin(), reals->end());
  if (auto integers = read_array<int64_t>(api, kGetInts, info, name)) return *integers;
  if (reals) return Reals{};
  fail(name, " must be a number, a string, a list of numbers or a tensor, got another type; ",
       kListHint);
}

template <class Item>
std::vector<Item> read_items(Api api, const Attribute* attribute, AttributeType type) {
  std::vector<Item> items(1);
  size_t bytes = 0;
  if (api.try_call(kReadAttribute, attribute, type, items.data(), sizeof(Item), &bytes)) {
    items.resize(bytes / sizeof(Item));
    if (items.empty() ||
        api.try_call(kReadAttribute, attribute, type, items.data(), bytes, &bytes)) {
      return {};
    }
  }
  items.resize(bytes / sizeof(Item));
  return items;
}

std::optional<Value> read_from_inference(Api api, const InferContext* context, const char* name) {
  const Attribute* attribute = nullptr;
  if (api.try_call(kInferAttribute, context, name, &attribute) || !attribute) return std::nullopt;
  for (const AttributeType type : {kInt, kInts}) {
    if (auto integers = read_items<int64_t>(api, attribute, type); !integers.empty())
      return integers;
  }
  for (const AttributeType type : {kFloat, kFloats}) {
    if (const auto reals = read_items<float>(api, attribute, type); !reals.empty()) {
      return Reals(reals.begin(), reals.end());
    }
  }
  // An attribute that cannot be read here, such as a tensor, becomes "". That fails validation
  // unless the op expects a string.
  return text_of(read_items<char>(api, attribute, kString));
}

}  // namespace

AttributeReader attributes_of(Api api, const KernelInfo* info) {
  return [=](const char* name) { return read_from_kernel(api, info, name); };
}

AttributeReader attributes_of(Api api, const InferContext* context) {
  return [=](const char* name) { return read_from_inference(api, context, name); };
}

std::shared_ptr<Node> read_node(const std::vector<const OpgraftOp*>& versions,
                                const AttributeReader& read) {
  const auto read_one = [&](const char* name) {
    try {
      return read(name);
    } catch (const Error& error) {
      fail_in(*versions.front(), error.what());
    }
  };
  const Value wanted = read_one("plugin_version").value_or(Texts{"1"});
  const auto* wanted_text = std::get_if<Texts>(&wanted);
  Texts known;
  for (const OpgraftOp* op : versions) {
    known.push_back(quote(std::to_string(op->version)));
    if (!wanted_text || wanted_text->front() != std::to_string(op->version)) continue;
    Values values;
    for (const OpgraftAttribute* field : fields_of(*op)) {
      auto value = read_one(field->name);
      if (!value) continue;
      // ONNX Runtime passes a list of strings to a kernel as an empty list of integers.
      const auto* integers = std::get_if<Integers>(&*value);
      const bool is_text = field->kind == OPGRAFT_ATTR_STRING || field->kind == OPGRAFT_ATTR_ENUM;
      if (is_text && integers && integers->empty()) {
        fail_in(*op, field->name, " must be ", type_name(*field), ", got a list; ", kListHint);
      }
      values[field->name] = std::move(*value);
    }
    return std::make_shared<Node>(*op, values);
  }
  fail_in(*versions.front(), "plugin_version must be ", join(known, ", ", " or "), ", got ",
          describe(wanted));
}

}  // namespace opgraft::ort
