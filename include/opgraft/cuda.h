// The context of a CUDA kernel. Nothing here allocates or synchronises, so graphs can capture it.
#pragma once

#include <opgraft/context.h>
#include <opgraft/detail/device_call.h>

#ifdef __CUDACC__
#include <cuda_runtime.h>

#include <string>
#endif

struct CUstream_st;

namespace opgraft {

struct Extent3 {
  Extent3(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {}
  int64_t x, y, z;
};

struct Launch {
  Extent3 blocks;
  Extent3 threads;
  size_t shared_bytes = 0;
  // Enables programmatic dependent launch (PDL): from sm_90 on, the kernel may start while the
  // previous kernel in the stream still runs. It must call `pdl_wait()` of device.cuh before it
  // reads what that kernel writes.
  bool starts_early = false;
};

// A readable value for the last field of a Launch.
inline constexpr bool kProgrammaticDependentLaunch = true;

class Cuda : public Context {
 public:
  using Context::Context;

  CUstream_st* stream() const { return static_cast<CUstream_st*>(call().stream); }

  // Replaces <<<...>>>, which host compilers cannot parse. Throws if the launch fails.
  template <class... Parameters, class... Arguments>
  void launch(const Launch& shape, void (*kernel)(Parameters...), Arguments... arguments) const;

  // These three mean the same as the methods of Cpu.
  template <class Body>
  void for_each(int64_t count, const Body& body) const;
  template <class T, int Rank, class Body>
  void for_each(const View<T, Rank>& view, const Body& body) const {
    detail::require_device_body(body, std::make_index_sequence<(Rank > 0 ? Rank : 0)>{});
    for_each(view.numel(), detail::per_axis(view, body));
  }
  template <class T, int Rank, class Function, class... Inputs>
  void map(const View<T, Rank>& y, const Function& function, const Inputs&... x) const;
};

#ifdef __CUDACC__
// An attribute of the current GPU.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) status = cudaDeviceGetAttribute(&value, attribute, device);
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  return value;
}

// Throws unless `status` is cudaSuccess.
inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, or the next valid call would report it.
  std::string message = std::string("CUDA: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    const std::string gpu = std::to_string(device_attribute(cudaDevAttrComputeCapabilityMajor)) +
                            std::to_string(device_attribute(cudaDevAttrComputeCapabilityMinor));
    message +=
        "; the library has no code for this GPU (sm_" + gpu + "): rebuild it with --arch " + gpu;
  }
  throw std::runtime_error(message);
}

// The virtual architecture, such as 80, of the version of `kernel` that the current GPU runs.
template <class Kernel>
int compiled_for(Kernel kernel) {
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, kernel));
  return code.ptxVersion;
}

// N elements, aligned so that one vectorised load or store moves them all.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T items[N];
};
#endif

}  // namespace opgraft

#ifdef __CUDACC__
#include <opgraft/detail/launch.cuh>
#elif !OPGRAFT_CUDA
// A library without CUDA never calls these, but a `cuda` method that is not a template must still
// compile.
template <class... Parameters, class... Arguments>
void opgraft::Cuda::launch(const Launch&, void (*)(Parameters...), Arguments...) const {}
template <class Body>
void opgraft::Cuda::for_each(int64_t, const Body&) const {}
template <class T, int Rank, class Function, class... Inputs>
void opgraft::Cuda::map(const View<T, Rank>&, const Function&, const Inputs&...) const {}
#endif
