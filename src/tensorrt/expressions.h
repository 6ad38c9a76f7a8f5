// Replays a shape tape on TensorRT's expression builder.
#pragma once

#include "core/node.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// `inputs` has an entry for each of the op's inputs, null for an omitted one.
void build_shapes(const OpgraftTape& tape, const std::vector<const nv::DimsExprs*>& inputs,
                  nv::DimsExprs* outputs, nv::IExprBuilder& builder);

// TensorRT can scale an extent only by a ratio of integers. Throws if that differs from PyTorch's
// result for any extent in `profile`. In `declared`, only the network's static extents are known.
void check_scales(const OpgraftOp& op, const Inference& declared, const Inference& profile);

}  // namespace opgraft::tensorrt
