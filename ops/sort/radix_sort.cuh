// A stable least-significant-digit radix sort of long rows, in one kernel.
//
// It sorts by each key's distance from the smallest key, and makes only the passes that the largest
// distance needs. So int64 indices take two or three passes instead of eight.
//
// A `Source` is constructed from its `Problem` and the number of a row. It has `key(position)`, and
// `write(rank, entry)` for the results.
#pragma once

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "parts.cuh"

namespace opgraft::sorting {

// A `Source` may specialise this.
template <class Source>
struct RadixSortOptions {
  // Whether it has `max_key()`, which saves the search for the range of the keys.
  static constexpr bool kHasMaxKey = false;
  // The kernel's launch bounds, which limit its registers.
  static constexpr int kMaxThreads = kDigits;
  static constexpr int kMinBlocksPerSm = sizeof(typename Source::Key) == 4 ? 2 : 1;
};

// One block's share of the sort. Thread d keeps the counts of digit d.
template <class Source>
class RadixSortBlock {
 public:
  using Key = typename Source::Key;
  static constexpr int kThreads = kDigits;
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<KeyRange, kThreads>;

  static constexpr int kItems =
      sizeof(Key) == 8 ? CudaTuning::kWideItemsPerThread : CudaTuning::kItemsPerThread;
  static constexpr int kTile = kThreads * kItems;

  struct Shared {
    struct Tile {
      Key keys[kTile];
      int positions[kTile];
    };
    union {
      int warp_counts[kThreads / kWarp][kDigits];
      Tile tile;
    };
    int by_digit[kDigits];
    KeyRange range;
    typename Scan::TempStorage scan;
    typename Reduce::TempStorage reduce;
  };

  __device__ RadixSortBlock(const Parts& parts, const Source& source, SortExchange& exchange,
                            Shared& shared)
      : parts_(parts),
        source_(source),
        exchange_(exchange),
        shared_(shared),
        part_(parts.part()),
        begin_(parts.begin()),
        end_(parts.end()) {}

  // `from` and `to` each have room for the row.
  __device__ void sort(Entry<Key>* from, Entry<Key>* to) {
    clear_group_counts(0);
    KeyRange range;
    if constexpr (RadixSortOptions<Source>::kHasMaxKey) {
      range = {0, source_.max_key()};
      load_tile(begin_, nullptr);
      parts_.barrier();  // No block may add to the group counts before they are cleared.
    } else {
      range = key_range();
    }
    const int bits = ::max(64 - __clzll(int64_t(range.high - range.low)), 1);
    const int passes = divide_up(bits, CudaTuning::kRadixBits);
    const bool is_one_tile = parts_.part_length() <= kTile;
    low_ = Key(range.low);
    digit_bits_ = divide_up(bits, passes);

    for (int pass = 0;; ++pass) {
      shift_ = pass * digit_bits_;
      const bool is_last = pass == passes - 1;
      const Entry<Key>* input = pass == 0 ? nullptr : from;
      int offset = is_one_tile ? 0 : first_offset(pass, count_part(input));
      for (int tile = begin_; tile < end_; tile += kTile) {
        if (input || !is_one_tile) load_tile(tile, input);  // Otherwise it is already loaded.
        const Bucket bucket = sort_tile(tile);
        if (is_one_tile) offset = first_offset(pass, bucket.count);
        write_tile(tile, offset - bucket.first, is_last ? nullptr : to);
        offset += bucket.count;
      }
      if (is_last) return;
      parts_.barrier();
      Entry<Key>* const written = to;
      to = from;
      from = written;
    }
  }

 private:
  static constexpr int kGroup = CudaTuning::kPartsPerGroup;

  // Where the entries with one digit are in a sorted tile.
  struct Bucket {
    int first;
    int count;
  };

  struct Union {
    __device__ KeyRange operator()(KeyRange a, KeyRange b) const {
      return {a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
    }
  };

  // A short tile has fewer items in each thread, so that all warps share its work.
  __device__ int items_in(int tile) const { return divide_up(::min(end_ - tile, kTile), kThreads); }

  // Each warp has a contiguous range, in which its lanes take turns.
  __device__ int position_of(int tile, int item) const {
    return tile + (threadIdx.x / kWarp * items_in(tile) + item) * kWarp + threadIdx.x % kWarp;
  }

  __device__ bool has_item(int tile, int item) const {
    return item < items_in(tile) && position_of(tile, item) < end_;
  }

  __device__ int digits() const { return 1 << digit_bits_; }
  __device__ int digit_of(Key key) const { return int((key - low_) >> shift_) & (digits() - 1); }

  // Without `from`, it reads the source. Positions are clamped rather than tested, so that all
  // loads are in flight together.
  __device__ void load_tile(int tile, const Entry<Key>* from) {
    if (from) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (item < items_in(tile)) entries_[item] = from[::min(position_of(tile, item), end_ - 1)];
      }
    } else {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        const int position = ::min(position_of(tile, item), end_ - 1);
        entries_[item] = {source_.key(position), position};
      }
    }
  }

  __device__ KeyRange block_union(KeyRange range) {
    range = Reduce(shared_.reduce).Reduce(range, Union{});
    if (threadIdx.x == 0) shared_.range = range;
    __syncthreads();
    return shared_.range;
  }

  // Blocks that share barriers must make the same number of passes, so they all get the same range.
  __device__ KeyRange key_range() {
    KeyRange range{~uint64_t{0}, 0};
    for (int tile = begin_; tile < end_; tile += kTile) {
      load_tile(tile, nullptr);
#pragma unroll
      for (const Entry<Key>& entry : entries_) range = Union{}(range, {entry.key, entry.key});
    }
    range = block_union(range);
    if (!parts_.is_split()) return range;
    if (threadIdx.x == 0) exchange_.ranges[blockIdx.x] = range;
    parts_.barrier();
    return block_union(threadIdx.x < gridDim.x ? exchange_.ranges[threadIdx.x] : range);
  }

  // The lanes of this warp that have the same digit. This is faster than __match_any_sync.
  __device__ static unsigned lanes_with(int digit) {
    unsigned lanes = ~0U;
#pragma unroll
    for (int bit = 0; bit < CudaTuning::kRadixBits; ++bit) {
      const bool is_set = digit >> bit & 1;
      lanes &= __ballot_sync(~0U, is_set) ^ (is_set ? 0 : ~0U);
    }
    return lanes;
  }

  // Returns the count of this thread's digit in the whole part.
  __device__ int count_part(const Entry<Key>* from) {
    shared_.by_digit[threadIdx.x] = 0;
    __syncthreads();
    for (int tile = begin_; tile < end_; tile += kTile) {
      load_tile(tile, from);
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (has_item(tile, item)) atomicAdd(&shared_.by_digit[digit_of(entries_[item].key)], 1);
      }
    }
    __syncthreads();
    return shared_.by_digit[threadIdx.x];
  }

  // Ranks each entry among those of its warp with the same digit, and counts them in `warp_counts`.
  __device__ void rank_in_warps(int tile, int (&ranks)[kItems]) {
    const int lane = threadIdx.x % kWarp;
    int* counts = shared_.warp_counts[threadIdx.x / kWarp];
#pragma unroll
    for (int digit = 0; digit < kDigits; digit += kWarp) counts[digit + lane] = 0;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (item >= items_in(tile)) break;
      const int digit = digit_of(entries_[item].key);
      const unsigned peers = lanes_with(digit) & __ballot_sync(~0U, has_item(tile, item));
      __syncwarp();
      ranks[item] = counts[digit] + __popc(peers & ((1U << lane) - 1));
      __syncwarp();
      if (peers >> lane == 1) counts[digit] = ranks[item] + 1;
    }
  }

  // Sorts the entries into shared memory, so that they can be written in runs. Scattered writes of
  // single entries take several times as long. Returns the bucket of this thread's digit.
  __device__ Bucket sort_tile(int tile) {
    int ranks[kItems];
    rank_in_warps(tile, ranks);
    __syncthreads();
    Bucket bucket{};
    if (threadIdx.x < digits()) {
#pragma unroll
      for (auto& warp : shared_.warp_counts) {
        const int count = warp[threadIdx.x];
        warp[threadIdx.x] = bucket.count;
        bucket.count += count;
      }
    }
    Scan(shared_.scan).ExclusiveSum(bucket.count, bucket.first);
    shared_.by_digit[threadIdx.x] = bucket.first;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (item >= items_in(tile)) break;
      const int digit = digit_of(entries_[item].key);
      ranks[item] += shared_.by_digit[digit] + shared_.warp_counts[threadIdx.x / kWarp][digit];
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (!has_item(tile, item)) break;
      shared_.tile.keys[ranks[item]] = entries_[item].key;
      shared_.tile.positions[ranks[item]] = entries_[item].position;
    }
    return bucket;
  }

  __device__ void clear_group_counts(int pass) {
    if (parts_.is_split() && part_ % kGroup == 0) {
      exchange_.group_counts[pass % 2][blockIdx.x][threadIdx.x] = 0;
    }
  }

  // Returns where this part's first entry with this thread's digit goes.
  __device__ int first_offset(int pass, int count) {
    int in_row = count;
    int in_earlier_parts = 0;
    if (parts_.is_split()) {
      const int digit = threadIdx.x;
      const int first_of_row = blockIdx.x - part_;
      const int first_of_group = blockIdx.x - part_ % kGroup;
      auto& groups = exchange_.group_counts[pass % 2];
      exchange_.counts[blockIdx.x][digit] = count;
      if (count > 0) atomicAdd(&groups[first_of_group][digit], count);
      clear_group_counts(pass + 1);
      parts_.barrier();

      const int parts = digit < digits() ? parts_.per_row() : 0;
      const int earlier_in_group = digit < digits() ? part_ % kGroup : 0;
      int of_group[kGroup];
      int of_part[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        of_group[i] = i * kGroup < parts ? groups[first_of_row + i * kGroup][digit] : 0;
        of_part[i] = i < earlier_in_group ? exchange_.counts[first_of_group + i][digit] : 0;
      }
      in_row = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        in_row += of_group[i];
        in_earlier_parts += of_part[i] + (i < part_ / kGroup ? of_group[i] : 0);
      }
    }
    int smaller = 0;
    Scan(shared_.scan).ExclusiveSum(in_row, smaller);
    return smaller + in_earlier_parts;
  }

  // The entries with this thread's digit go to their place in the tile plus `displacement`. Without
  // `to`, it writes the results.
  __device__ void write_tile(int tile, int displacement, Entry<Key>* to) {
    shared_.by_digit[threadIdx.x] = displacement;
    __syncthreads();
    const int length = ::min(end_ - tile, kTile);
#pragma unroll 2
    for (int i = threadIdx.x; i < length; i += kThreads) {
      const Entry<Key> entry{shared_.tile.keys[i], shared_.tile.positions[i]};
      const int rank = i + shared_.by_digit[digit_of(entry.key)];
      if (to) {
        to[rank] = entry;
      } else {
        source_.write(rank, entry);
      }
    }
    __syncthreads();
  }

  const Parts& parts_;
  const Source& source_;
  SortExchange& exchange_;
  Shared& shared_;
  int part_;
  int begin_;
  int end_;
  Key low_;
  int digit_bits_;
  int shift_;
  Entry<Key> entries_[kItems];
};

template <class Source>
__global__ void __launch_bounds__(RadixSortOptions<Source>::kMaxThreads,
                                  RadixSortOptions<Source>::kMinBlocksPerSm)
    radix_sort_kernel(Parts parts, typename Source::Problem p, SortExchange* exchange,
                      Entry<typename Source::Key>* entries) {
  __shared__ typename RadixSortBlock<Source>::Shared shared;
  const Source source(p, parts.row());
  entries += int64_t{2} * parts.row() * parts.length();
  RadixSortBlock<Source>(parts, source, *exchange, shared).sort(entries, entries + parts.length());
}

// Holds the workspace that `reserve_radix_sort` has reserved, for any number of sorts.
template <class Source>
class RadixSort {
 public:
  RadixSort(const Cuda& ctx, int rows, int length)
      : parts_(rows, length),
        exchange_(ctx.scratch<SortExchange>(1)),
        entries_(ctx.scratch<Entry<typename Source::Key>>(int64_t{2} * rows * length)) {}

  void operator()(const Cuda& ctx, const typename Source::Problem& p) const {
    parts_.launch(ctx, kDigits, radix_sort_kernel<Source>, p, exchange_, entries_);
  }

 private:
  Parts parts_;
  SortExchange* exchange_;
  Entry<typename Source::Key>* entries_;
};

}  // namespace opgraft::sorting
