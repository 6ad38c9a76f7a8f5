// Which types and formats an op accepts from TensorRT's builder.
#pragma once

#include "core/node.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// Whether `all[position]` suits the entries before it. `declared` are the inputs' types in the
// network, where known.
bool supports_format(const Node& node, const std::vector<int32_t>& declared, int position,
                     const nv::DynamicPluginTensorDesc* all, int num_inputs);

}  // namespace opgraft::tensorrt
