// Adds ops to a session's options.
#pragma once

#include <opgraft/abi.h>

#include "onnxruntime/declarations.h"

namespace opgraft::ort {

// The ops may come from several libraries. `error`, unless null, is reported instead.
Status* register_ops(SessionOptions* options, const ApiBase* base, const OpgraftOp* const* ops,
                     size_t count, const char* error = nullptr) noexcept;

}  // namespace opgraft::ort
