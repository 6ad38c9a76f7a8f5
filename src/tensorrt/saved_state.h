// What a plugin saves in an engine. docs/formats.md describes the bytes.
#pragma once

#include "core/node.h"

namespace opgraft::tensorrt {

inline constexpr const char* kSavedField = "opgraft_state";

struct SavedState {
  Values values;
  Integers size_lengths;  // TensorRT tells these only while it builds.
};

std::string save_state(const Node& node, const Integers& size_lengths);
// Throws if the bytes are damaged, of a newer format, or another op's.
SavedState restore_state(const OpgraftOp& op, std::string_view bytes);

uint64_t checksum(std::string_view bytes);

}  // namespace opgraft::tensorrt
