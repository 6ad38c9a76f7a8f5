// Opens shared libraries.
#pragma once

#include <opgraft/abi.h>

#include <string>

namespace opgraft {

// Libraries stay loaded for good, since runtimes keep pointers into them.
void* open_shared_library(const std::string& path);

// Throws unless the file is a sound op library of an ABI that this version knows.
const OpgraftLibrary& open_op_library(const std::string& path);

}  // namespace opgraft
