// The context of a CUDA kernel. Nothing here allocates or synchronises, so graphs can capture it.
#pragma once

#include <opgraft/context.h>
#include <opgraft/detail/architectures.h>
#include <opgraft/detail/device_call.h>
#include <opgraft/detail/loops.h>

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
  // The blocks of a thread block cluster. More than one needs sm_90, and must divide `blocks`.
  Extent3 cluster = 1;
};

// A readable value for `Launch::starts_early`.
inline constexpr bool kProgrammaticDependentLaunch = true;

// It inherits `for_each` and `map`.
class Cuda : public detail::Loops<Cuda, true> {
 public:
  using Loops::Loops;

  CUstream_st* stream() const { return static_cast<CUstream_st*>(call().stream); }

  // Replaces <<<...>>>, which host compilers cannot parse. Throws if the launch fails.
  template <class... Parameters, class... Arguments>
  void launch(const Launch& shape, void (*kernel)(Parameters...), Arguments... arguments) const;

 private:
  friend Loops;

  template <class Body>
  void run_flat(int64_t count, const Body& body) const;
  template <class T, int Rank, class Body, size_t... Axis>
  void run_per_axis(const View<T, Rank>& view, const Body& body,
                    std::index_sequence<Axis...>) const;
  template <size_t... I, class... T, class Function, class... X, bool... kMayBroadcast>
  void run_map(const detail::MapOutputs<std::index_sequence<I...>, T...>& y,
               const Function& function, const detail::MapInput<X, kMayBroadcast>&... x) const;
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
// These two use launch.cuh.
#include <opgraft/detail/for_each.cuh>
#include <opgraft/detail/map.cuh>
#elif !OPGRAFT_CUDA
// A library without CUDA never calls these, but a `cuda` method that is not a template must still
// compile.
template <class... Parameters, class... Arguments>
void opgraft::Cuda::launch(const Launch&, void (*)(Parameters...), Arguments...) const {}
template <class Body>
void opgraft::Cuda::run_flat(int64_t, const Body&) const {}
template <class T, int Rank, class Body, size_t... Axis>
void opgraft::Cuda::run_per_axis(const View<T, Rank>&, const Body&,
                                 std::index_sequence<Axis...>) const {}
template <size_t... I, class... T, class Function, class... X, bool... kMayBroadcast>
void opgraft::Cuda::run_map(const detail::MapOutputs<std::index_sequence<I...>, T...>&,
                            const Function&, const detail::MapInput<X, kMayBroadcast>&...) const {}
#endif
