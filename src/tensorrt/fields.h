// Plugin fields as attribute values.
#pragma once

#include "core/attribute.h"
#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// The type that a creator announces for an attribute.
nv::PluginFieldType field_type(const OpgraftAttribute& attribute);

// Copies all that the fields point to, since the parser frees it at once. Fields may be unaligned.
// `extra` describes a field that the caller takes beside the op's own.
Values read_fields(const OpgraftOp& op, const nv::PluginFieldCollection& fields,
                   const OpgraftAttribute* extra = nullptr);

}  // namespace opgraft::tensorrt
