// Moves attribute values between an op's members and the C interface.
#pragma once

#include <opgraft/schema.h>
#include <opgraft/small_list.h>
#include <opgraft/view.h>

#include <stdexcept>
#include <string>
#include <vector>

namespace opgraft::detail {

struct AttributeSpec {
  const char* name = "";
  Names choices;
  bool required = false;
  int32_t kind = 0;
  bool is_list = false;
  int32_t dtype = 0;
  // The default value. `kind` says which of the three vectors holds it.
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::vector<std::string> texts;
};

template <class T>
constexpr int32_t kind_of() {
  if constexpr (std::is_same_v<T, int64_t>) return OPGRAFT_ATTR_INT;
  if constexpr (std::is_same_v<T, bool>) return OPGRAFT_ATTR_BOOL;
  if constexpr (std::is_enum_v<T>) return OPGRAFT_ATTR_ENUM;
  if constexpr (std::is_same_v<T, float>) return OPGRAFT_ATTR_FLOAT;
  if constexpr (std::is_same_v<T, double>) return OPGRAFT_ATTR_DOUBLE;
  if constexpr (std::is_same_v<T, std::string>) return OPGRAFT_ATTR_STRING;
  return 0;
}

template <class T>
struct Member {
  static_assert(kind_of<T>() != 0,
                "an attribute is an int64_t, float, double, bool, std::string or enum, "
                "a std::vector or SmallList of those, or Weights<T>");

  static void describe(AttributeSpec& spec, const T& initial) {
    spec.kind = kind_of<T>();
    if constexpr (std::is_same_v<T, std::string>) {
      spec.texts.push_back(initial);
    } else if constexpr (std::is_floating_point_v<T>) {
      spec.reals.push_back(initial);
    } else {
      spec.integers.push_back(int64_t(initial));
    }
  }

  static T read(const OpgraftValue& value, int64_t index = 0) {
    if constexpr (std::is_same_v<T, std::string>) {
      return static_cast<const char* const*>(value.items)[index];
    } else if constexpr (std::is_floating_point_v<T>) {
      return T(static_cast<const double*>(value.items)[index]);
    } else {
      return T(static_cast<const int64_t*>(value.items)[index]);
    }
  }
};

template <class T>
struct Member<std::vector<T>> {
  static void describe(AttributeSpec& spec, const std::vector<T>& initial) {
    spec.kind = kind_of<T>();
    spec.is_list = true;
    for (const T& item : initial) Member<T>::describe(spec, item);
  }

  static std::vector<T> read(const OpgraftValue& value) {
    std::vector<T> items;
    items.reserve(value.count);
    for (int64_t i = 0; i < value.count; ++i) items.push_back(Member<T>::read(value, i));
    return items;
  }
};

template <class T, int Capacity>
struct Member<SmallList<T, Capacity>> {
  static void describe(AttributeSpec& spec, const SmallList<T, Capacity>& initial) {
    Member<std::vector<T>>::describe(spec, std::vector<T>(initial.begin(), initial.end()));
  }

  static SmallList<T, Capacity> read(const OpgraftValue& value) {
    SmallList<T, Capacity> items;
    for (int64_t i = 0; i < value.count; ++i) items.push_back(Member<T>::read(value, i));
    return items;
  }
};

template <class T>
inline constexpr int64_t kMaxItems = INT64_MAX;
template <class T, int Capacity>
inline constexpr int64_t kMaxItems<SmallList<T, Capacity>> = Capacity;

template <class T>
struct Member<Weights<T>> {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, half> ||
                    std::is_same_v<T, bfloat16> || std::is_same_v<T, int8_t> ||
                    std::is_same_v<T, int32_t>,
                "TensorRT's parser passes on only float, half, bfloat16, int8 and int32 weights");

  static void describe(AttributeSpec& spec, const Weights<T>&) {
    spec.kind = OPGRAFT_ATTR_WEIGHTS;
    spec.is_list = true;
    spec.dtype = dtype_of<T>();
    spec.required = true;
  }

  static Weights<T> read(const OpgraftValue& value) {
    return {static_cast<const T*>(value.items), value.count};
  }
};

// `Owner` is the op, or a base of it.
template <class Op, class Owner, class T>
AttributeSpec describe_attribute(const Attribute<Owner, T>& attribute, const Op& initial) {
  AttributeSpec spec;
  spec.name = attribute.name;
  spec.choices = attribute.choices;
  spec.required = attribute.required;
  Member<T>::describe(spec, initial.*attribute.member);
  return spec;
}

template <class Op, class Owner, class T>
void assign_attribute(const Attribute<Owner, T>& attribute, const OpgraftValue& value, Op& op) {
  if (value.count > kMaxItems<T>) {
    throw std::invalid_argument(std::string("attribute '") + attribute.name +
                                "' must have at most " + std::to_string(kMaxItems<T>) +
                                " items, got " + std::to_string(value.count));
  }
  op.*attribute.member = Member<T>::read(value);
}

}  // namespace opgraft::detail
