// Converts between TensorRT's plugin fields and attribute values.
#pragma once

#include "core/attribute.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// The field type that a creator declares for an attribute.
nv::PluginFieldType field_type(const OpgraftAttribute& attribute);

// Copies the fields' data, because the ONNX parser frees it right after the call. The data may be
// unaligned. `extra` describes one more field that the caller accepts besides the op's own.
Values read_fields(const OpgraftOp& op, const nv::PluginFieldCollection& fields,
                   const OpgraftAttribute* extra = nullptr);

}  // namespace opgraft::tensorrt
