// The kernel for mode `area` in which a team of threads sums each window. A team is anything from
// one thread to a cluster of blocks, so that even a few large windows fill the GPU.
#pragma once

#include <cooperative_groups.h>

#include "cuda_tools.cuh"

namespace opgraft::resize {

// What a thread loads at a time.
enum class Item : uint8_t {
  element,
  channels,  // A pack of one pixel's channels, which are summed apart.
  pixels,    // An aligned pack of one row. Those of its pixels that are in the window are summed.
  // The same if a pixel has a few channels. As many packs as it has channels hold kPack whole
  // pixels. Each lane takes one of these packs, so an element of its pack always has one channel.
  interleaved
};

// An axis of adaptive average pooling, for which in * (out + 1) fits in an int.
struct PooledAxis {
  int in;
  FastDivmod out;

  __device__ Span window(int output) const {
    const int first = out.divide(output * in);
    return {first, out.divide((output + 1) * in + out - 1) - first};
  }
};

// The threads of a block are [pixels, members, lanes]. The lanes take neighbouring channels, and
// the members of a team take turns at a window's items.
struct Pooling {
  PooledAxis depth, height, width;
  int channels;
  int pixels;  // In all of y.
  FastDivmod channel_tiles;
  FastDivmod row_items, rows;  // In the largest window.
  int items;
  int cluster_log2;
  FastDivmod pack_group;  // For Item::interleaved: the elements of kPack pixels.
  int packed_elements;    // Those of x that are in whole packs.
  bool is_small;          // Whether the next kernel's blocks fit beside this grid.
};

inline constexpr int kMaxPoolingThreads = 1024;

template <class T, Item kItem>
class WindowSum {
 public:
  static constexpr int kCount =
      kItem == Item::channels || kItem == Item::interleaved ? kPack<T> : 1;
  static constexpr int kBatch = kItem == Item::element ? CudaTuning::kPoolingElementsInFlight
                                                       : CudaTuning::kPoolingPacksInFlight;

  __device__ WindowSum(const Pooling& p, const T* x, int pixel, int channel) : p_(p), x_(x) {
    columns_ = p.width.window(p.width.out.divmod(pixel));
    rows_ = p.height.window(p.height.out.divmod(pixel));
    slices_ = p.depth.window(p.depth.out.divmod(pixel));
    const int row = (pixel * p.depth.in + slices_.first) * p.height.in + rows_.first;
    start_ = (row * p.width.in + columns_.first) * p.channels + channel;
  }

  __device__ int size() const { return slices_.count * rows_.count * columns_.count; }

  // Sums every `stride`-th item from `first` on. Partial sums keep the rounding error small.
  __device__ Values<kCount> of_items(int first, int stride) const {
    constexpr int kBatchesPerPart = 16;
    Values<kCount> total{};
    while (first < p_.items) {
      Values<kCount> part{};
#pragma unroll 1
      for (int b = 0; b < kBatchesPerPart && first < p_.items; ++b, first += kBatch * stride) {
        Loaded batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = load(first + i * stride);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) part.add(1, widened(batch[i]));
      }
      total.add(1, part);
    }
    return total;
  }

  // The sum of this channel's elements in the last, partial pack of x, which no item loads. That
  // pack must lie within one row.
  __device__ float of_partial_pack() const {
    const int last_row = row_start(slices_.count - 1, rows_.count - 1);
    const int first = ::max(last_row, p_.packed_elements);
    float sum = 0;
#pragma unroll 1
    for (int at = last_row + (columns_.count - 1) * p_.channels; at >= first; at -= p_.channels) {
      sum += x_[at];
    }
    return sum;
  }

 private:
  struct Loaded {
    std::conditional_t<kItem == Item::element, T, uint4> bits;
    int skipped;  // For a pack of a row: its elements before the window.
  };

  __device__ int row_start(int slice, int row) const {
    return start_ + (slice * p_.height.in + row) * (p_.width.in * p_.channels);
  }
  __device__ int row_length() const {
    return kItem == Item::pixels ? columns_.count : columns_.count * p_.channels;
  }

  // Gives zeros for an item outside the window.
  __device__ Loaded load(int item) const {
    const int column = p_.row_items.divmod(item);
    const int row = p_.rows.divmod(item);
    const bool has_row = row < rows_.count && item < slices_.count;
    const int start = row_start(item, row);
    Loaded loaded{};
    if constexpr (kItem == Item::pixels || kItem == Item::interleaved) {
      const int lane = kItem == Item::pixels ? 0 : threadIdx.x;
      const int at = kItem == Item::pixels
                         ? column * kPack<T> + (start & -kPack<T>)
                         : (p_.pack_group.divide(start) + column) * p_.pack_group + lane * kPack<T>;
      loaded.skipped = start - lane - at;
      if (has_row && -loaded.skipped < row_length() && at < p_.packed_elements) {
        loaded.bits = load_pack(x_ + at);
      }
    } else if (has_row && column < columns_.count) {
      const T* from = x_ + (start + column * p_.channels);
      if constexpr (kItem == Item::element) {
        loaded.bits = *from;
      } else {
        loaded.bits = load_pack(from);
      }
    }
    return loaded;
  }

  __device__ Values<kCount> widened(const Loaded& loaded) const {
    if constexpr (kItem == Item::element) {
      return {{loaded.bits}};
    } else if constexpr (kItem == Item::channels) {
      return widen<T>(loaded.bits);
    } else {
      const Values<kPack<T>> values = widen<T>(loaded.bits);
      Values<kCount> inside{};
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) {
        if (unsigned(i - loaded.skipped) < unsigned(row_length())) inside[i % kCount] += values[i];
      }
      return inside;
    }
  }

  const Pooling& p_;
  const T* __restrict__ x_;
  Span slices_, rows_, columns_;
  int start_;
};

__device__ inline int thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

// For Item::interleaved. The lanes' sums are those of N whole pixels, and each lane gets the total
// of one channel.
template <int N>
__device__ Values<1> sum_by_channel(const Values<N>& sums) {
  struct alignas(16) Aligned {
    Values<N> values;
  };
  Aligned* const own = dynamic_shared<Aligned>() + thread_in_block();
  *own = {sums};
  __syncthreads();
  const float* pixels = reinterpret_cast<const float*>(own - threadIdx.x);
  float total = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) total += pixels[i * blockDim.x + threadIdx.x];
  __syncthreads();
  return {{total}};
}

// Sums over the members of each team, whose number is a power of two. The first member of the
// cluster's first block gets the result.
template <int N>
__device__ void sum_over_team(Values<N>& sum, [[maybe_unused]] int cluster_log2) {
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  // If teams do not straddle warps unevenly, the members within a warp need no shared memory.
  const bool shuffles = kWarp % blockDim.x == 0;
  int distance = 1;
  for (; shuffles && distance < blockDim.y && distance * blockDim.x < kWarp; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += __shfl_xor_sync(~0U, sum[i], distance * blockDim.x);
  }
  float* const shared = dynamic_shared<float>() + thread_in_block();
  const auto publish = [&] {
#pragma unroll
    for (int i = 0; i < N; ++i) shared[i * threads] = sum[i];
  };
  const auto add = [&](const float* other) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += other[i * threads];
  };
  constexpr int kFanIn = 8;
  for (; distance < blockDim.y; distance *= kFanIn) {
    if ((threadIdx.y & (distance - 1)) == 0) publish();
    __syncthreads();
    if ((threadIdx.y & (kFanIn * distance - 1)) != 0) continue;
#pragma unroll
    for (int k = 1; k < kFanIn; ++k) {
      if (k * distance < blockDim.y) add(shared + k * distance * blockDim.x);
    }
  }
#if __CUDA_ARCH__ >= 900
  if (cluster_log2 == 0) return;
  const auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.y == 0) publish();
  cluster.sync();
  if (threadIdx.y == 0 && cluster.block_rank() == 0) {
#pragma unroll 4
    for (int rank = 1; rank < 1 << cluster_log2; ++rank) add(cluster.map_shared_rank(shared, rank));
  }
  cluster.sync();  // A block's shared memory ends with it.
#endif
}

// The channels of y that a thread writes.
template <class T, Item kItem>
inline constexpr int kThreadChannels = kItem == Item::channels ? kPack<T> : 1;

template <class T, Item kItem>
__global__ void __launch_bounds__(kMaxPoolingThreads)
    pooling_kernel(const __grid_constant__ Pooling p, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kThreadChannels<T, kItem>;
  const int rank = blockIdx.x & ((1 << p.cluster_log2) - 1);
  int block = blockIdx.x >> p.cluster_log2;
  const int channel = (p.channel_tiles.divmod(block) * blockDim.x + threadIdx.x) * kCount;
  const int pixel = block * blockDim.z + threadIdx.z;
  const bool exists = channel < p.channels && pixel < p.pixels;

  const WindowSum<T, kItem> window(p, x, exists ? pixel : 0, exists ? channel : 0);
  const int member = rank * blockDim.y + threadIdx.y;
  pdl_wait();
  if (p.is_small) pdl_launch_dependents();
  const auto own = window.of_items(exists ? member : p.items, blockDim.y << p.cluster_log2);
  Values<kCount> sum;
  if constexpr (kItem == Item::interleaved) {
    sum = sum_by_channel(own);
  } else {
    sum = own;
  }
  sum_over_team(sum, p.cluster_log2);
  if (!exists || member != 0) return;

  if constexpr (kItem == Item::pixels || kItem == Item::interleaved) {
    sum[0] += window.of_partial_pack();
  }
  const Values<kCount> mean = sum * __fdividef(1, float(window.size()));
  y += pixel * p.channels + channel;
  if constexpr (kItem == Item::channels) {
    store_pack(y, mean);
  } else {
    *y = mean[0];
  }
}

}  // namespace opgraft::resize
