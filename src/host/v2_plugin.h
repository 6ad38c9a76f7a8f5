// Wraps TensorRT 8 plugins in the V3 interface, so that the host and its checks work on both kinds.
#pragma once

#include "host/plugin.h"

namespace opgraft::host {

// Returns the creators from getPluginCreators or, if there are none, those that the library
// registers with TensorRT 8 when it is loaded.
std::vector<Creator> load_v2_creators(const std::string& path);

}  // namespace opgraft::host
