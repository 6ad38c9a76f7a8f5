// Builds the OrtCustomOp structs that represent all versions of one op in ONNX Runtime.
#pragma once

#include <deque>

#include "onnxruntime/api.h"

namespace opgraft::ort {

// ONNX Runtime needs one struct for each execution provider and type signature. The signatures are
// only for its type inference: all structs run the same code, which validates the tensors itself.
struct TypedCustomOp : CustomOp {
  Api api;
  std::vector<const OpgraftOp*> versions;
  int32_t device;
  std::vector<int> input_types;
  std::vector<int> output_types;
};

// Appends the structs of one op. `handles_skipped_inputs` says whether this version of ONNX Runtime
// can run shape inference on a node that skips an optional input.
void add_custom_ops(Api api, const std::vector<const OpgraftOp*>& versions,
                    bool handles_skipped_inputs, std::deque<TypedCustomOp>& custom_ops);

}  // namespace opgraft::ort
