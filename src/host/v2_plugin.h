// The plugins of TensorRT 8 behind the V3 interface, so that the host and its checks serve both.
#pragma once

#include "host/plugin.h"

namespace opgraft::host {

// From getPluginCreators, or else what the library enters in the registry of TensorRT 8 as it loads.
std::vector<Creator> load_v2_creators(const std::string& path);

}  // namespace opgraft::host
