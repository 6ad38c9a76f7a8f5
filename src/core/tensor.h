// Element types and tensors of the C interface.
#pragma once

#include <opgraft/abi.h>

#include <cstdint>
#include <string>
#include <vector>

namespace opgraft {

using Extents = std::vector<int64_t>;

// As NumPy and PyTorch spell it.
std::string dtype_name(int32_t dtype);
// 0 for a type that no op takes.
int64_t dtype_size(int32_t dtype);
const char* device_name(int32_t device);

// A tensor without gaps. Throws if the rank or the size is beyond the limits.
OpgraftTensor make_tensor(void* data, int32_t dtype, const int64_t* shape, size_t rank,
                          int32_t layout = OPGRAFT_CONTIGUOUS);
OpgraftTensor omitted_tensor();

int64_t numel(const OpgraftTensor& tensor);
size_t byte_size(const OpgraftTensor& tensor);
// Element `index` of an int32 or int64 tensor on the host.
int64_t integer_at(const OpgraftTensor& tensor, int64_t index);

}  // namespace opgraft
