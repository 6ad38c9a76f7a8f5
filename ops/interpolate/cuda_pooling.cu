// Launches the kernels for mode `area`. For pooling_kernel, it chooses the items and the teams.
#include <numeric>

#include "cuda_kernels.h"
#include "cuda_run_mean.cuh"
#include "cuda_small_windows.cuh"

namespace opgraft::resize {
namespace {

// An axis that is pooled to one output joins the axis before it, which makes rows longer.
void merge_into(Axis& inner, Axis& outer) {
  if (inner.out != 1 || outer.in % outer.out != 0) return;
  inner.max_taps *= outer.max_taps;
  inner.in *= outer.in;
  inner.out = outer.out;
  outer = {};
}

bool is_pooled(const Axis& axis) { return axis.filter == Filter::box || axis.is_identity(); }
bool fits_int(const Axis& axis) {
  return int64_t{axis.in + 1} * (axis.out + 1) <= kMaxElements / 2;
}

template <int Channels, int Rows, int Columns, class T>
bool try_windows_up_to(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  if (g.height.max_taps > Rows || g.width.max_taps > Columns) return false;
  const SmallWindows p{{g.height.in, g.height.out},
                       {g.width.in, g.width.out},
                       g.channels / Channels,
                       g.channels,
                       g.planes * g.out_plane() / Channels};
  ctx.launch({divide_up(p.threads, kSmallWindowThreads), kSmallWindowThreads, 0,
              kProgrammaticDependentLaunch},
             small_windows_kernel<T, Channels, Rows, Columns>, p, x, y);
  return true;
}

template <class T, Item kItem>
void launch(const Cuda& ctx, const Geometry& g, int row_items, const T* x, T* y) {
  constexpr int kCount = WindowSum<T, kItem>::kCount;
  constexpr int kBatch = WindowSum<T, kItem>::kBatch;
  const auto kernel = pooling_kernel<T, kItem>;
  const int pixels = g.planes * g.out_plane() / g.channels;
  const int items = g.depth.max_taps * g.height.max_taps * row_items;
  const int groups = g.channels / kThreadChannels<T, kItem>;
  const int lanes =
      even_part_size(groups, kItem == Item::channels ? CudaTuning::kMaxPoolingLanes : kWarp);
  const int tiles = divide_up(groups, lanes);

  // Teams grow until the GPU is full, as long as a member has more than one batch of items.
  const int64_t teams = int64_t{pixels} * groups;
  const int64_t full = int64_t{CudaTuning::kPoolingThreadsPerSm} * multiprocessors();
  int members = 1;
  while (members * lanes * 2 <= kMaxPoolingThreads && teams * members < full &&
         items > kBatch * members) {
    members *= 2;
  }
  // If SMs are still idle, a team spans a cluster.
  const int max_cluster_log2 = compiled_for(kernel) >= 90 ? CudaTuning::kMaxClusterLog2 : 0;
  int cluster_log2 = 0;
  while (cluster_log2 < max_cluster_log2 &&
         (int64_t{pixels} * tiles << (cluster_log2 + 1)) <= multiprocessors() &&
         items > (kBatch * members << (cluster_log2 + 1))) {
    ++cluster_log2;
  }
  constexpr int kMaxBlockDepth = 64;  // CUDA's limit.
  int per_block = 1;
  while (per_block < kMaxBlockDepth &&
         per_block * members * lanes < CudaTuning::kMinPoolingThreads) {
    per_block *= 2;
  }

  const int64_t blocks = int64_t{divide_up(pixels, per_block)} * tiles << cluster_log2;
  const int threads = lanes * members * per_block;
  const Pooling p{{g.depth.in, g.depth.out},
                  {g.height.in, g.height.out},
                  {g.width.in, g.width.out},
                  g.channels,
                  pixels,
                  tiles,
                  row_items,
                  g.height.max_taps,
                  items,
                  cluster_log2,
                  kItem == Item::interleaved ? g.channels * kPack<T> : 1,
                  g.planes * g.in_plane() / kPack<T> * kPack<T>,
                  blocks * threads <= full};
  ctx.launch({blocks,
              {lanes, members, per_block},
              sizeof(float) * kCount * threads,
              kProgrammaticDependentLaunch,
              1 << cluster_log2},
             kernel, p, x, y);
}

}  // namespace

template <class T>
bool try_small_windows(const Cuda& ctx, Geometry g, const T* x, T* y) {
  if (!g.depth.is_identity() || !is_pooled(g.height) || !is_pooled(g.width)) return false;
  g = signals_as_planes(g);
  if (!fits_int(g.height) || !fits_int(g.width)) return false;
  if (has_packed_pixels(g, x, y)) {
    return try_windows_up_to<kPack<T>, 3, 3>(ctx, g, x, y) ||
           try_windows_up_to<kPack<T>, 4, 4>(ctx, g, x, y);
  }
  if (g.channels == 3 && try_windows_up_to<3, 3, 3>(ctx, g, x, y)) return true;
  return try_windows_up_to<1, 1, 8>(ctx, g, x, y) || try_windows_up_to<1, 3, 3>(ctx, g, x, y) ||
         try_windows_up_to<1, 5, 5>(ctx, g, x, y);
}

template <class T>
bool try_pooling(const Cuda& ctx, Geometry g, const T* x, T* y) {
  if (!is_pooled(g.depth) || !is_pooled(g.height) || !is_pooled(g.width)) return false;
  g = signals_as_planes(g);
  if (g.height.out == 1 && g.depth.out == 1) merge_into(g.height, g.depth);
  if (g.width.out == 1 && g.height.out == 1) merge_into(g.width, g.height);
  if (!fits_int(g.depth) || !fits_int(g.height) || !fits_int(g.width)) return false;

  const int taps = g.width.max_taps;
  const bool is_regular = g.width.in == taps * g.width.out;
  const bool windows_are_runs =
      is_regular && g.depth.in == g.depth.out && g.height.in == g.height.out;
  if (windows_are_runs && !has_packed_pixels(g, x, y) &&
      try_run_means(ctx, g.planes * g.out_plane() / g.channels, taps, g.channels, x, y)) {
    return true;
  }

  const bool has_packed_rows =
      misalignment(x) == 0 && (g.in_row() >= kPack<T> || g.planes * g.in_plane() % kPack<T> == 0);
  // Windows that start at a multiple of their length, a power of two, never straddle packs.
  const int offset = kPack<T> - (is_regular ? std::gcd(taps, kPack<T>) : 1);
  const int row_packs = divide_up(offset + taps, kPack<T>);
  if (has_packed_pixels(g, x, y)) {
    launch<T, Item::channels>(ctx, g, taps, x, y);
  } else if (has_packed_rows && g.channels == 1 && taps >= CudaTuning::kMinPackedWindowWidth) {
    launch<T, Item::pixels>(ctx, g, row_packs, x, y);
  } else if (has_packed_rows && g.channels <= kWarp &&
             taps >= CudaTuning::kMinInterleavedWindowWidth) {
    launch<T, Item::interleaved>(ctx, g, row_packs, x, y);
  } else {
    launch<T, Item::element>(ctx, g, taps, x, y);
  }
  return true;
}

template bool try_small_windows(const Cuda&, Geometry, const float*, float*);
template bool try_small_windows(const Cuda&, Geometry, const half*, half*);
template bool try_small_windows(const Cuda&, Geometry, const bfloat16*, bfloat16*);
template bool try_pooling(const Cuda&, Geometry, const float*, float*);
template bool try_pooling(const Cuda&, Geometry, const half*, half*);
template bool try_pooling(const Cuda&, Geometry, const bfloat16*, bfloat16*);

}  // namespace opgraft::resize
