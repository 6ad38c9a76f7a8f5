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

// The field of a V2 plugin that `opgraft prepare` writes. See V2Tensors::types.
inline constexpr const char* kTensorTypesField = "tensorrt8_types";

// What a plugin for TensorRT 8 saves beside that state.
struct V2Tensors {
  int32_t num_inputs = 0;  // enqueue is not told.
  // The type that the op sees for each input and then each output, or 0 where it follows the
  // network. Empty unless the node is in the form that `opgraft prepare` writes.
  Integers types;
};

std::string save_v2_state(const V2Tensors& tensors, const std::string& state);
std::pair<V2Tensors, SavedState> restore_v2_state(const OpgraftOp& op, std::string_view bytes);

uint64_t checksum(std::string_view bytes);

}  // namespace opgraft::tensorrt
