// Runs a kernel on ONNX Runtime's tensors, threads and stream.
#pragma once

#include "core/kernel.h"
#include "onnxruntime/api.h"

namespace opgraft::ort {

void compute(Api api, const Kernel& kernel, KernelContext* context);

}  // namespace opgraft::ort
