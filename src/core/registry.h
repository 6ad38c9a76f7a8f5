// The table of this library's ops.
#pragma once

#include <opgraft/abi.h>

namespace opgraft {

// Code inside the library calls this, not the exported opgraft_library(): the dynamic loader binds
// that name to whichever op library came first in the process.
const OpgraftLibrary& own_library();

}  // namespace opgraft
