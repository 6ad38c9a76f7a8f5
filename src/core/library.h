// Opens shared libraries.
#pragma once

#include <opgraft/abi.h>

#include <string>

namespace opgraft {

// The library is never unloaded, because runtimes keep pointers into it.
void* open_shared_library(const std::string& path);

// Throws unless the file is a valid op library with a supported ABI version.
const OpgraftLibrary& open_op_library(const std::string& path);

}  // namespace opgraft
