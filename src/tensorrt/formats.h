// Decides which types and formats an op accepts from TensorRT's builder.
#pragma once

#include "core/node.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// Whether the op supports `all[position]`, given the entries before it. `declared` holds the types
// that the network declares for the inputs, where they are known.
bool supports_format(const Node& node, const std::vector<int32_t>& declared, int position,
                     const nv::DynamicPluginTensorDesc* all, int num_inputs);

}  // namespace opgraft::tensorrt
