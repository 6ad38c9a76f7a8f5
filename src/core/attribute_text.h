// The text form of attribute values: 7, 0.1, [1,2] or ["a","b"]. See docs/formats.md.
#pragma once

#include <optional>
#include <string_view>

#include "core/attribute.h"

namespace opgraft {

std::string to_text(const Value& value, bool is_list);

// Each returns nullopt if the text is malformed. A single item may be written without brackets.
std::optional<Integers> parse_integers(std::string_view text);
std::optional<Reals> parse_reals(std::string_view text);
std::optional<Texts> parse_texts(std::string_view text);

}  // namespace opgraft
