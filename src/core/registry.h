// The table of this library's ops.
#pragma once

#include <opgraft/abi.h>

namespace opgraft {

// Code inside the library must call this instead of the exported opgraft_library(), because the
// dynamic loader binds that symbol to the first op library that the process loaded.
const OpgraftLibrary& own_library();

}  // namespace opgraft
