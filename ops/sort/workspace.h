// The scratch memory of the CUDA algorithms for long rows, which the shape rules must reserve.
#pragma once

#include <opgraft/shape.h>

#include "keys.h"
#include "tuning.h"

namespace opgraft::sorting {

inline constexpr int kDigits = 1 << CudaTuning::kRadixBits;
inline constexpr int kSelectDigits = 1 << CudaTuning::kSelectBits;
inline constexpr int kMaxSelectPasses = 63 / CudaTuning::kSelectBits + 1;
// The most blocks in a launch that splits rows into parts.
inline constexpr int kMaxParts = CudaTuning::kPartsPerGroup * CudaTuning::kPartsPerGroup;

struct KeyRange {
  uint64_t low;
  uint64_t high;
};

// What the blocks of a radix sort tell each other, by block.
struct SortExchange {
  KeyRange ranges[kMaxParts];
  int counts[kMaxParts][kDigits];
  // By the first block of each group. Even and odd passes alternate, so that each pass can clear
  // the counts of the next.
  int group_counts[2][kMaxParts][kDigits];
};

// The keys below a threshold, and those that equal it.
struct Tally {
  int below;
  int equal;
};

// What the blocks of a radix select tell each other. A split row has at least two blocks.
struct SelectExchange {
  Tally tallies[kMaxParts];
  int counts[kMaxParts / 2][kMaxSelectPasses][kSelectDigits];
};

// The runs of equal rows that start in some range of the sorted rows.
struct Runs {
  int count;
  int last_start;
};

// The most blocks among which unique divides the sorted rows.
inline constexpr int kMaxRunBlocks = 512;

// Reserves the workspace of `RadixSort` for so many elements, if `is_needed`.
inline void reserve_radix_sort(Rule& r, Condition is_needed, Dim elements, Dim key_bytes) {
  r.scratch<SortExchange>(select(is_needed, 1, 0));
  r.scratch<char>(select(is_needed, 2 * elements * 2 * key_bytes, 0));
}

// Reserves the workspace for sorting elements of the first input, on either device.
inline void reserve_sort(Rule& r, Dim elements, Dim kept) {
  const Dim key_bytes = max(r.element_size(0), 4);
  const Condition is_long = kept > CudaTuning::kMaxShortRow;
  reserve_radix_sort(r, r.on(Device::cuda) && is_long, elements, key_bytes);
  r.scratch<char>(select(r.on(Device::cpu), elements * 2 * key_bytes, 0));
}

}  // namespace opgraft::sorting
