// Serves the ways of loading in which an op library starts before TensorRT. They rely on a plugin
// library's being linked against TensorRT, which ours is not.
#pragma once

#include <string_view>
#include <vector>

namespace opgraft::tensorrt {

// Whether LD_PRELOAD names the library, or Python's ctypes is opening it, as Polygraphy does.
// `callers` are the files of the functions on the stack, innermost first.
bool is_loaded_as_plugin(std::string_view own_path, const std::vector<const char*>& callers);

// Loads the TensorRT that the program would load later, so that there is a registry to enter. The
// program then gets that same instance.
void load_tensorrt_early();

}  // namespace opgraft::tensorrt
