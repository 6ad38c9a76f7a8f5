// TensorRT shows a plugin its size inputs only when it asks for the outputs' shapes. In all other
// calls they are stood in for by their lengths, and the outputs' extents supply their values.
#pragma once

#include "core/node.h"

namespace opgraft::tensorrt {

// The device inputs, then a size input of each length.
Operands with_size_inputs(const Node& node, Operands inputs, const Integers& lengths);

// Lengths for which the shape rule gives these outputs, or none if there are none. It serves a
// plugin object that does not descend from the one that TensorRT asked for shapes. Any such lengths
// will do, since kernels do not see size inputs.
Integers find_size_lengths(const Node& node, const Operands& inputs, const Operands& outputs);

}  // namespace opgraft::tensorrt
