// TensorRT passes size inputs (its "shape inputs") to a plugin only in getOutputShapes. In all
// other calls, the plugin uses stand-ins of the right lengths, and takes what it needs of their
// values from the outputs' extents.
#pragma once

#include "core/node.h"

namespace opgraft::tensorrt {

// Returns the device inputs, followed by a size input of unknown values for each of `lengths`.
Operands with_size_inputs(const Node& node, Operands inputs, const Integers& lengths);

// Searches for size-input lengths with which the shape rule gives these outputs, and returns an
// empty list if there are none. A plugin needs this if it was not cloned from the object on which
// TensorRT called getOutputShapes. Any matching lengths work, because kernels do not see size
// inputs.
Integers find_size_lengths(const Node& node, const Operands& inputs, const Operands& outputs);

}  // namespace opgraft::tensorrt
