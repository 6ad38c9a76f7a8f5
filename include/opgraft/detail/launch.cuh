// The definitions of the methods of Cuda, which need nvcc. Only cuda.h includes this.
#pragma once

namespace opgraft {

namespace detail {

inline constexpr int kThreads = 256;

inline dim3 to_dim3(const Extent3& extent) {
  if (extent.x > INT32_MAX || extent.y > UINT16_MAX || extent.z > UINT16_MAX) {
    throw std::length_error("the tensors need a larger CUDA grid than one launch can have");
  }
  return {unsigned(extent.x), unsigned(extent.y), unsigned(extent.z)};
}

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) body(i);
}

template <int N, class T, class Function, class... Packs>
__device__ Pack<T, N> map_pack(const Function& function, Packs... x) {
  Pack<T, N> y;
#pragma unroll
  for (int i = 0; i < N; ++i) y.items[i] = function(x.items[i]...);
  return y;
}

template <int N, class T, class Function, class... Inputs>
__global__ void map_kernel(int64_t count, Function function, T* y, const Inputs*... x) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
  if (first + N <= count) {
    *reinterpret_cast<Pack<T, N>*>(y + first) =
        map_pack<N, T>(function, *reinterpret_cast<const Pack<Inputs, N>*>(x + first)...);
  } else {
    for (int64_t i = first; i < count; ++i) y[i] = function(x[i]...);
  }
}

template <int N, class T>
bool is_aligned_for(const T* data) {
  return reinterpret_cast<uintptr_t>(data) % alignof(Pack<T, N>) == 0;
}

template <int N, class T, class Function, class... Inputs>
void launch_map(const Cuda& ctx, int64_t count, const Function& function, T* y,
                const Inputs*... x) {
  const Launch shape{(count + kThreads * N - 1) / (kThreads * N), kThreads};
  ctx.launch(shape, map_kernel<N, T, Function, Inputs...>, count, function, y, x...);
}

}  // namespace detail

template <class... Parameters, class... Arguments>
void Cuda::launch(const Launch& shape, void (*kernel)(Parameters...),
                  Arguments... arguments) const {
  if (shape.blocks.x == 0 || shape.blocks.y == 0 || shape.blocks.z == 0) return;
  // More than 48 KiB of shared memory needs an opt-in, and static shared memory counts too.
  if (shape.shared_bytes > 32 * 1024) {
    // Opt in to the device's maximum, not to this launch's size. Otherwise one host thread could
    // lower the limit just before another launches.
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kernel));
    const int max_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    max_bytes - int(attributes.sharedSizeBytes)));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = detail::to_dim3(shape.blocks);
  config.blockDim = detail::to_dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream();
  cudaLaunchAttribute pdl{};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  config.attrs = &pdl;
  config.numAttrs = shape.starts_early && compiled_for(kernel) >= 90 ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class Body>
void Cuda::for_each(int64_t count, const Body& body) const {
  using detail::kThreads;
  detail::require_device_call(body, &count);
  launch({(count + kThreads - 1) / kThreads, kThreads}, detail::for_each_kernel<Body>, count, body);
}

template <class T, int Rank, class Function, class... Inputs>
void Cuda::map(const View<T, Rank>& y, const Function& function, const Inputs&... x) const {
  detail::require_device_call(function, x.data()...);
  constexpr int kPack = 16 / sizeof(T);
  if ((detail::is_aligned_for<kPack>(y.data()) && ... && detail::is_aligned_for<kPack>(x.data()))) {
    detail::launch_map<kPack>(*this, y.numel(), function, y.data(), x.data()...);
  } else {
    detail::launch_map<1>(*this, y.numel(), function, y.data(), x.data()...);
  }
}

}  // namespace opgraft
