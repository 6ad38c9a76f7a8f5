// Adds ops to a session's options.
#pragma once

#include <opgraft/abi.h>

#include "onnxruntime/declarations.h"

namespace opgraft::ort {

// The ops may come from several libraries. If `error` is not null, it is returned as a failed
// status and nothing is registered.
Status* register_ops(SessionOptions* options, const ApiBase* base, const OpgraftOp* const* ops,
                     size_t count, const char* error = nullptr) noexcept;

}  // namespace opgraft::ort
