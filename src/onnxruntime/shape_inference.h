// Tells ONNX Runtime the outputs' shapes, with a name for each extent that is not yet known.
#pragma once

#include "core/node.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

// Sets nothing if a rank is unknown, and throws if the node is wrong. ONNX Runtime ignores that
// error; the kernel then reports it.
void infer_shapes(Api api, const Node& node, const InferContext* context);

}  // namespace opgraft::ort
