// Replays a shape tape on TensorRT's expression builder.
#pragma once

#include "core/node.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// `inputs` has an entry for each of the op's inputs, null for an omitted one.
void build_shapes(const OpgraftTape& tape, const std::vector<const nv::DimsExprs*>& inputs,
                  nv::DimsExprs* outputs, nv::IExprBuilder& builder);

// TensorRT can scale an extent only by a ratio. Throws if that gives another extent than PyTorch's
// anywhere in `profile`. `declared` knows just the extents that are constants of the network.
void check_scales(const OpgraftOp& op, const Inference& declared, const Inference& profile);

}  // namespace opgraft::tensorrt
