// Chooses the CUDA kernel. Each call is one launch, with no workspace.
#include "cuda_direct.cuh"
#include "cuda_doubling.cuh"
#include "cuda_huge.cuh"
#include "cuda_kernels.h"
#include "cuda_nearest.cuh"
#include "cuda_reduce.cuh"
#include "cuda_tiled.cuh"

namespace opgraft::resize {
namespace {

int64_t count_outputs(const Geometry& g) { return int64_t{g.planes} * g.out_plane(); }

// A sliding window loads an input once for several output rows. That pays off only in a large call,
// and only if the outputs have inputs in common.
bool should_slide(const Geometry& g, int taps, CudaTuning::PointwiseLimit limit) {
  return taps * count_outputs(g) > int64_t{limit.loads_per_sm} * multiprocessors() +
                                       int64_t{limit.loads_per_input} * g.planes * g.in_plane();
}

// Chooses between tiled_kernel and direct_kernel for the stencil S, or returns false for neither.
template <class S, class T>
bool try_sliding_window(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  if (has_packed_pixels(g, x, y)) {
    const int taps = std::max(S::kTaps, CudaTuning::kMinTapsOfPackedPixels);
    if (g.is_1d() || !should_slide(g, taps, CudaTuning::kPackedPointwiseLimit)) return false;
    launch_direct<S>(ctx, g, x, y);
    return true;
  }
  const bool reads_most_of_a_tile =
      g.height.in < (S::kHeight + CudaTuning::kTiledRowSlack) * g.height.out &&
      g.width.in <= CudaTuning::kMaxTiledColumnsPerOutput * g.width.out;
  const bool use_packs =
      is_pack_aligned(y, g.out_row()) && g.width.step <= CudaTuning::kMaxPackedStep &&
      (S::kWidth < 4 || g.out_row() >= CudaTuning::kMinPacksPerCubicRow * kPack<T>);
  // Nearest gains from storing packs, even in signals, which have no rows in common.
  const int taps = S::kTaps == 1 && use_packs ? CudaTuning::kPackedNearestTaps : S::kTaps;
  if (!reads_most_of_a_tile || (g.is_1d() && !use_packs) ||
      !should_slide(g, taps, CudaTuning::kPointwiseLimit)) {
    return false;
  }
  return use_packs ? try_tiled<S, true>(ctx, g, x, y) : try_tiled<S, false>(ctx, g, x, y);
}

template <class T>
bool try_short_windows(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  return with_stencil(g, [&](auto stencil) {
    using S = decltype(stencil);
    if constexpr (S::kHeight == S::kWidth) {  // The other stencil is for 1-D signals.
      if (try_sliding_window<S>(ctx, g, x, y)) return;
    }
    launch_pointwise(ctx, g, x, y);
  });
}

template <bool kPacked, class T>
bool try_long_windows(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  const int overlap = window_overlap(g);
  return (overlap == 4 && try_reduce<kPacked, 4>(ctx, g, x, y)) ||
         (overlap == 2 && try_reduce<kPacked, 2>(ctx, g, x, y)) ||
         try_reduce<kPacked, 1>(ctx, g, x, y);
}

template <class T>
bool has_few_windows(const Geometry& g, const T* x, const T* y) {
  const int64_t windows = count_outputs(g) / (has_packed_pixels(g, x, y) ? kPack<T> : 1);
  return windows <= int64_t{CudaTuning::kMaxPooledWindowsPerSm} * multiprocessors();
}

template <class T>
void run(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  if (try_doubling(ctx, g, x, y)) return;
  if (try_nearest(ctx, g, x, y)) return;
  if (try_short_windows(ctx, halving_as_linear(g), x, y)) return;
  if (try_small_windows(ctx, g, x, y)) return;
  if (has_few_windows(g, x, y) && try_pooling(ctx, g, x, y)) return;
  if (is_pack_aligned(x, g.in_row()) && try_long_windows<true>(ctx, g, x, y)) return;
  if (try_long_windows<false>(ctx, g, x, y)) return;
  if (try_pooling(ctx, g, x, y)) return;
  launch_huge(ctx, g, x, y);
}

}  // namespace
}  // namespace opgraft::resize

namespace opgraft {

template <class T>
void Interpolate::cuda(Cuda ctx, In<T> x, Out<T> y) const {
  resize::for_each_part(*this, x, y, [&](const resize::Geometry& g, const T* from, T* to) {
    resize::run(ctx, g, from, to);
  });
}

template void Interpolate::cuda(Cuda, In<float>, Out<float>) const;
template void Interpolate::cuda(Cuda, In<half>, Out<half>) const;
template void Interpolate::cuda(Cuda, In<bfloat16>, Out<bfloat16>) const;

}  // namespace opgraft
