// The context of a CUDA kernel. Nothing here allocates or synchronises, so graphs can capture it.
#pragma once

#include <opgraft/context.h>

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
  // From sm_90 on, the kernel may then start while the one before it runs. It must call
  // `wait_for_earlier_kernel()` of device.cuh before it reads what that one writes.
  bool starts_early = false;
};

class Cuda : public Context {
 public:
  using Context::Context;

  CUstream_st* stream() const { return static_cast<CUstream_st*>(call().stream); }

  // Stands in for <<<...>>>, which no host compiler parses. Throws if the launch fails.
  template <class... Parameters, class... Arguments>
  void launch(const Launch& shape, void (*kernel)(Parameters...), Arguments... arguments) const;

  // As Cpu's.
  template <class Body>
  void for_each(int64_t count, const Body& body) const;
  template <class T, int Rank, class Body>
  void for_each(const View<T, Rank>& view, const Body& body) const {
    for_each(view.numel(), detail::per_axis(view, body));
  }
  template <class T, int Rank, class Function, class... Inputs>
  void map(const View<T, Rank>& y, const Function& function, const Inputs&... x) const;
};

}  // namespace opgraft

#ifdef __CUDACC__
#include <opgraft/detail/launch.cuh>
#elif !OPGRAFT_CUDA
// A library without CUDA never calls these, but a `cuda` body that is no template must compile.
template <class... Parameters, class... Arguments>
void opgraft::Cuda::launch(const Launch&, void (*)(Parameters...), Arguments...) const {}
template <class Body>
void opgraft::Cuda::for_each(int64_t, const Body&) const {}
template <class T, int Rank, class Function, class... Inputs>
void opgraft::Cuda::map(const View<T, Rank>&, const Function&, const Inputs&...) const {}
#endif
