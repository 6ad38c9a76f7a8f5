// Handles an op library that is loaded before TensorRT, by LD_PRELOAD or ctypes. Those methods
// assume that a plugin library links to TensorRT and so loads it, which an op library does not.
#pragma once

#include <string_view>
#include <vector>

namespace opgraft::tensorrt {

// Whether LD_PRELOAD names the library, or Python's ctypes is opening it, as Polygraphy does.
// `callers` holds the file of each function on the call stack, innermost first.
bool is_loaded_as_plugin(std::string_view own_path, const std::vector<const char*>& callers);

// Loads the TensorRT that the program would load later, so that there is a registry in which to
// register the plugins. The program then gets the same instance.
void load_tensorrt_early();

}  // namespace opgraft::tensorrt
