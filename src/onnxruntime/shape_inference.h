// Reports a node's output shapes to ONNX Runtime, with a symbolic name for each unknown extent.
#pragma once

#include "core/node.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

// Sets no shapes if an input's rank is unknown, and throws if the node is invalid. The caller
// ignores that error, and the kernel reports it later.
void infer_shapes(Api api, const Node& node, const InferContext* context);

}  // namespace opgraft::ort
