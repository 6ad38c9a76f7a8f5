// Prints and parses the text form of attribute values.
#include "core/attribute_text.h"

#include <array>
#include <charconv>

#include "core/error.h"

namespace opgraft {
namespace {

template <class Number>
std::string item_text(Number number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr};
}

std::string item_text(const std::string& text) {
  std::string escaped = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return escaped + '"';
}

class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  bool at_end() {
    skip_spaces();
    return rest_.empty();
  }

  bool consume(char expected) {
    if (at_end() || rest_.front() != expected) return false;
    rest_.remove_prefix(1);
    return true;
  }

  template <class Number>
  bool read(Number& number) {
    skip_spaces();
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    rest_.remove_prefix(end - rest_.data());
    return error == std::errc{};
  }

  bool read(std::string& text) {
    if (!consume('"')) return false;
    for (; !rest_.empty() && rest_.front() != '"'; rest_.remove_prefix(1)) {
      if (rest_.front() == '\\' && rest_.size() > 1) rest_.remove_prefix(1);
      text += rest_.front();
    }
    return consume('"');
  }

 private:
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  std::string_view rest_;
};

template <class Items>
std::optional<Items> parse(std::string_view text) {
  Scanner scanner(text);
  Items items;
  const bool bracketed = scanner.consume('[');
  if (!bracketed || !scanner.consume(']')) {
    do {
      if (!scanner.read(items.emplace_back())) return std::nullopt;
    } while (bracketed && scanner.consume(','));
    if (bracketed && !scanner.consume(']')) return std::nullopt;
  }
  return scanner.at_end() ? std::optional(std::move(items)) : std::nullopt;
}

}  // namespace

std::string to_text(const Value& value, bool is_list) {
  Texts items;
  std::visit(
      [&](const auto& list) {
        if constexpr (!std::is_same_v<decltype(list), const Blob&>) {
          for (const auto& item : list) items.push_back(item_text(item));
        }
      },
      value);
  return is_list ? concat("[", join(items, ","), "]") : join(items);
}

std::optional<Integers> parse_integers(std::string_view text) { return parse<Integers>(text); }
std::optional<Reals> parse_reals(std::string_view text) { return parse<Reals>(text); }
std::optional<Texts> parse_texts(std::string_view text) { return parse<Texts>(text); }

}  // namespace opgraft
