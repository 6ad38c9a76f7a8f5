// Turns a functor that lacks OPGRAFT_HD into an error that names the line that passed it. These
// functions do nothing at run time.
#pragma once

#include <opgraft/portable.h>

#include <cstdint>
#include <utility>

namespace opgraft::detail {

// nvcc prints a backtrace only for a call from a __host__ __device__ template, where it is warning
// 20014.
#ifdef __CUDA_ARCH__
#pragma nv_diagnostic push
#pragma nv_diag_error 20014
template <class Function, class... Arguments>
OPGRAFT_HD void require_device_call(const Function& function, const Arguments*... arguments) {
  if (false) function(*arguments...);
}
#pragma nv_diagnostic pop
#else
template <class Function, class... Arguments>
OPGRAFT_HD void require_device_call(const Function&, const Arguments*...) {}
#endif

// The same for a body that takes one index for each axis.
template <class Body, size_t... Axis>
void require_device_body(const Body& body, std::index_sequence<Axis...>) {
  const int64_t index[sizeof...(Axis) + 1] = {};
  require_device_call(body, &index[Axis]...);
}

}  // namespace opgraft::detail
