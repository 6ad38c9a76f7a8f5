// The exception type, and helpers that build error messages.
#pragma once

#include <opgraft/abi.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace opgraft {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

inline std::string qualified_name(const OpgraftOp& op) {
  return *op.domain ? concat(op.domain, "::", op.name) : op.name;
}

template <class... Parts>
[[noreturn]] void fail_in(const OpgraftOp& op, const Parts&... parts) {
  fail(qualified_name(op), ": ", parts...);
}

// Joins the items with `between`. With " or " as `last`, the result is "a, b or c".
inline std::string join(const std::vector<std::string>& items, std::string_view between = ", ",
                        std::string_view last = {}) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 == items.size() && !last.empty() ? last : between;
    text += items[i];
  }
  return text;
}

// Quotes untrusted text for a one-line message: truncates it, and keeps only printable ASCII.
inline std::string quote(std::string_view text) {
  constexpr size_t kMaxLength = 60;
  std::string shown = "\"";
  for (const char c : text.substr(0, kMaxLength)) shown += c >= ' ' && c <= '~' ? c : '?';
  return shown + (text.size() > kMaxLength ? "...\"" : "\"");
}

}  // namespace opgraft
