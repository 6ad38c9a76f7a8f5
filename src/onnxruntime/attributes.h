// Reads a node's attributes. ONNX Runtime has one API for that in kernels and another in shape
// inference.
#pragma once

#include <functional>

#include "core/node.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

// Returns an attribute in the type that it is stored in, or nullopt if it is absent.
using AttributeReader = std::function<std::optional<Value>(const char* name)>;

AttributeReader attributes_of(Api api, const KernelInfo* info);
AttributeReader attributes_of(Api api, const InferContext* context);

// `versions` holds all versions of one op. The node's plugin_version attribute selects one.
std::shared_ptr<Node> read_node(const std::vector<const OpgraftOp*>& versions,
                                const AttributeReader& read);

}  // namespace opgraft::ort
