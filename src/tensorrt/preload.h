// Serves LD_PRELOAD, where an op library starts before the program has loaded TensorRT.
#pragma once

namespace opgraft::tensorrt {

// If LD_PRELOAD names `own_path`, loads the TensorRT that the program would load later, so that
// there is a registry to enter. The program then gets that same instance.
void load_tensorrt_if_preloaded(const char* own_path);

}  // namespace opgraft::tensorrt
