// The structs by which ONNX Runtime knows the ops of one name.
#pragma once

#include <deque>

#include "onnxruntime/api.h"

namespace opgraft::ort {

// ONNX Runtime takes a struct for each provider and row of types. The rows only serve its type
// inference: all structs run the same code, which checks the tensors itself.
struct OpRow : CustomOp {
  Api api;
  std::vector<const OpgraftOp*> versions;
  int32_t device;
  std::vector<int> input_types;
  std::vector<int> output_types;
};

// `survives_gaps`: whether this ONNX Runtime's shape inference copes with a skipped input.
void add_rows(Api api, const std::vector<const OpgraftOp*>& versions, bool survives_gaps,
              std::deque<OpRow>& rows);

}  // namespace opgraft::ort
