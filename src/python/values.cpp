// Converts attribute values between Python and C++.
#include "core/error.h"
#include "python/module.h"

namespace opgraft::python {
namespace {

template <class Items>
std::optional<Value> convert_all(const nb::list& items) {
  Items converted(items.size());
  for (size_t i = 0; i < converted.size(); ++i) {
    // Do not accept a float as an integer.
    const bool is_integer = PyIndex_Check(items[i].ptr()) != 0;
    if (std::is_same_v<Items, Integers> && !is_integer) return std::nullopt;
    if (!nb::try_cast(items[i], converted[i])) return std::nullopt;
  }
  return converted;
}

std::optional<Value> to_value(nb::handle object) {
  nb::list items;
  if (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) {
    items = nb::list(object);
  } else {
    items.append(object);
  }
  if (items.size() == 2 && nb::isinstance<nb::bytes>(items[1])) {
    const auto bytes = nb::borrow<nb::bytes>(items[1]);
    return Blob{nb::cast<int32_t>(items[0]), {bytes.c_str(), bytes.size()}};
  }
  if (auto integers = convert_all<Integers>(items)) return integers;
  if (auto texts = convert_all<Texts>(items)) return texts;
  return convert_all<Reals>(items);
}

}  // namespace

Values to_values(const OpgraftOp& op, const nb::dict& attributes) {
  Values values;
  for (const auto [key, object] : attributes) {
    if (object.is_none()) continue;
    const auto name = nb::cast<std::string>(key);
    std::optional<Value> value = to_value(object);
    if (!value) {
      fail_in(op, name, " must be a number, a string or a list of one of them, got ",
              quote(nb::repr(object).c_str()));
    }
    values[name] = std::move(*value);
  }
  return values;
}

nb::object from_value(const Value& value, bool is_list) {
  return std::visit(
      [is_list](const auto& items) -> nb::object {
        if constexpr (std::is_same_v<decltype(items), const Blob&>) {
          return nb::make_tuple(items.dtype, nb::bytes(items.bytes.data(), items.bytes.size()));
        } else {
          return is_list ? nb::cast(items) : nb::cast(items.front());
        }
      },
      value);
}

}  // namespace opgraft::python
