// Creates an instance of an op's struct from attribute values.
#pragma once

#include <functional>
#include <memory>

#include "core/attribute.h"

namespace opgraft {

using Instance = std::unique_ptr<void, void (*)(void*)>;

// Returns the address at which the op will read the weights of the attribute with this index.
using WeightsLocator = std::function<const void*(size_t index, const Blob&)>;

// `values` has one canonical value for each attribute. Without `setup`, the instance can trace its
// shape rule but cannot run.
Instance make_instance(const OpgraftOp& op, const std::vector<Value>& values,
                       const WeightsLocator& locate, const OpgraftSetup* setup);

}  // namespace opgraft
