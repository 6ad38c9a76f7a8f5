// How the CPU kernels hold rows, and move through the tensors' memory.
#pragma once

#include <algorithm>

#include "cpu_row.h"

namespace opgraft::resize {

inline constexpr int64_t kElementsPerTask = 1 << 17;

// Rows of floats, each starting a cache line and followed by RowResizer's slack.
class RowBuffers {
 public:
  RowBuffers(int rows, int64_t length)
      : pitch_((length + RowResizer::kSlack + kLine - 1) / kLine * kLine),
        storage_(rows * pitch_) {}

  float* operator[](int row) { return &storage_[row * pitch_]; }

 private:
  static constexpr int64_t kLine = kCacheLine / sizeof(float);

  int64_t pitch_;
  AlignedArray<float> storage_;
};

// Keeps the cache a little ahead of a pass through memory. Rows that are short, or visited in
// bursts, throw the hardware's own prefetcher off.
class Lookahead {
 public:
  void advance_to(const void* position) {
    const uintptr_t goal = reinterpret_cast<uintptr_t>(position) + kDistance;
    for (next_ = std::max(next_, goal - kDistance); next_ < goal; next_ += kCacheLine) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(next_));  // NOLINT(performance-no-int-to-ptr)
    }
  }

 private:
  static constexpr uintptr_t kDistance = 4096;

  uintptr_t next_ = 0;
};

// Floats go straight to the output, unless their slack would reach into another task's part.
template <class T>
class RowWriter {
 public:
  RowWriter(T* y, int64_t rows, int64_t length)
      : y_(y), end_(y + rows * length), length_(length), buffer_(1, length) {}

  // `make(row)` fills in the next row.
  template <class Make>
  void write(const Make& make) {
    lookahead_.advance_to(y_ + length_);
    float* row = buffer_[0];
    if constexpr (std::is_same_v<T, float>) {
      if (end_ - y_ >= length_ + RowResizer::kSlack) row = y_;
    }
    make(row);
    if (row == buffer_[0]) std::copy_n(row, length_, y_);
    y_ += length_;
  }

 private:
  T* y_;
  T* end_;
  int64_t length_;
  RowBuffers buffer_;
  Lookahead lookahead_;
};

}  // namespace opgraft::resize
