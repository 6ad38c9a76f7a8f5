// An op's own object, made from attribute values.
#pragma once

#include <functional>
#include <memory>

#include "core/attribute.h"

namespace opgraft {

using Instance = std::unique_ptr<void, void (*)(void*)>;

// Says where the weights of the attribute with this index lie.
using WeightsLocator = std::function<const void*(size_t index, const Blob&)>;

// `values` are canonical, one for each attribute.
Instance make_instance(const OpgraftOp& op, const std::vector<Value>& values,
                       const WeightsLocator& locate, const OpgraftSetup* setup);

}  // namespace opgraft
