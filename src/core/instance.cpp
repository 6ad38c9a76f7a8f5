// Converts attribute values to their C form and passes them to the op's `create` function.
#include "core/instance.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "core/tensor.h"

namespace opgraft {

Instance make_instance(const OpgraftOp& op, const std::vector<Value>& values,
                       const WeightsLocator& locate, const OpgraftSetup* setup) {
  std::deque<Integers> enum_indices;
  std::deque<std::vector<const char*>> c_strings;
  std::vector<OpgraftValue> c_values;
  const auto add = [&](const auto& items) {
    c_values.push_back({items.data(), int64_t(items.size())});
  };

  for (int i = 0; i < op.num_attributes; ++i) {
    const OpgraftAttribute& attribute = *op.attributes[i];
    if (const auto* integers = std::get_if<Integers>(&values[i])) {
      add(*integers);
    } else if (const auto* reals = std::get_if<Reals>(&values[i])) {
      add(*reals);
    } else if (const auto* blob = std::get_if<Blob>(&values[i])) {
      c_values.push_back({locate(i, *blob), int64_t(blob->bytes.size()) / dtype_size(blob->dtype)});
    } else if (attribute.kind == OPGRAFT_ATTR_ENUM) {
      Integers& indices = enum_indices.emplace_back();
      const char* const* first = attribute.choices;
      for (const std::string& name : std::get<Texts>(values[i])) {
        indices.push_back(std::find(first, first + attribute.num_choices, name) - first);
      }
      add(indices);
    } else {
      std::vector<const char*>& pointers = c_strings.emplace_back();
      for (const std::string& text : std::get<Texts>(values[i])) pointers.push_back(text.c_str());
      add(pointers);
    }
  }

  void* instance = nullptr;
  if (const char* error = op.create(c_values.data(), setup, &instance)) fail_in(op, error);
  return {instance, op.destroy};
}

}  // namespace opgraft
