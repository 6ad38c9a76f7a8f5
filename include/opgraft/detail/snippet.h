// Support for the sources that opgraft.plugin.Plugin generates: plugin fields and example shapes.
#pragma once

#include <opgraft/shape.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

namespace opgraft::snippet {

// A vector with the accessors of protobuf's repeated fields. A wrong index is an error.
template <class T>
class List : public std::vector<T> {
 public:
  explicit List(const char* name, std::vector<T> items = {})
      : std::vector<T>(std::move(items)), name_(name) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
  int size() const { return int(std::vector<T>::size()); }
  decltype(auto) operator[](int64_t index) { return this->at(checked(index)); }
  decltype(auto) operator[](int64_t index) const { return this->at(checked(index)); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
  decltype(auto) Get(int64_t index) const { return this->at(checked(index)); }

 private:
  size_t checked(int64_t index) const {
    if (index >= 0 && index < size()) return size_t(index);
    throw std::out_of_range(std::string(name_) + " has " + std::to_string(size()) +
                            " items, got the index " + std::to_string(index));
  }

  const char* name_;
};

// Bytes are stored as hexadecimal digits, since a string attribute cannot contain NUL.
inline std::string from_hex(const std::string& digits) {
  if (digits.size() % 2 != 0 || digits.find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw std::invalid_argument("a bytes field must be pairs of hexadecimal digits");
  }
  const auto value = [](char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; };
  std::string bytes(digits.size() / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) {
    bytes[i] = char(value(digits[2 * i]) * 16 + value(digits[2 * i + 1]));
  }
  return bytes;
}

template <class T, class Stored>
List<T> repeated(const char* name, const std::vector<Stored>& stored) {
  return List<T>(name, std::vector<T>(stored.begin(), stored.end()));
}

inline List<std::string> repeated_bytes(const char* name, std::vector<std::string> stored) {
  std::transform(stored.begin(), stored.end(), stored.begin(), from_hex);
  return List<std::string>(name, std::move(stored));
}

// Reads shapes that are written one after another, each as its rank and then its extents.
inline std::vector<std::vector<int64_t>> unpack_shapes(const std::vector<int64_t>& packed) {
  std::vector<std::vector<int64_t>> shapes;
  for (auto at = packed.begin(); at != packed.end(); at += 1 + *at) {
    if (*at < 0 || *at >= packed.end() - at) {
      throw std::invalid_argument("the example shapes are malformed");
    }
    shapes.emplace_back(at + 1, at + 1 + *at);
  }
  return shapes;
}

// The shape rule of a plugin that was given none. It accepts only the shapes of the example
// tensors.
inline Shapes example_rule(Rule& r, const Shapes& inputs, const std::vector<int64_t>& packed,
                           size_t num_outputs) {
  const auto examples = unpack_shapes(packed);
  r.require(examples.size() == inputs.size() + num_outputs,
            "example_shapes must list each input and each output");
  Shapes outputs;
  for (size_t i = 0; i < examples.size(); ++i) {
    Shape shape;
    std::string text;
    for (const int64_t extent : examples[i]) {
      shape.push_back(extent);
      text += (text.empty() ? "" : ", ") + std::to_string(extent);
    }
    if (i >= inputs.size()) {
      outputs.push_back(shape);
    } else {
      r.require(inputs[i] == shape, "input " + std::to_string(i) + " must be [" + text +
                                        "], as its example was, since the Plugin has no shape=");
    }
  }
  return outputs;
}

}  // namespace opgraft::snippet
