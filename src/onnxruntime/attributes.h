// Reads a node's attributes, which a kernel and shape inference each reach in their own way.
#pragma once

#include <functional>

#include "core/node.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

// Gives an attribute in whichever type it has, or nothing if it is absent.
using AttributeReader = std::function<std::optional<Value>(const char* name)>;

AttributeReader attributes_of(Api api, const KernelInfo* info);
AttributeReader attributes_of(Api api, const InferContext* context);

// `versions` are the ops of one name; the node's plugin_version picks among them.
std::shared_ptr<Node> read_node(const std::vector<const OpgraftOp*>& versions,
                                const AttributeReader& read);

}  // namespace opgraft::ort
