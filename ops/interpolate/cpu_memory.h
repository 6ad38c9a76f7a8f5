// Row buffers, prefetching and output for the CPU kernels.
#pragma once

#include <algorithm>

#include "cpu_row.h"

namespace opgraft::resize {

// Rows of floats. Each is aligned to a cache line and followed by RowResizer::kSlack floats.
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

// Software prefetching for a forward pass through memory. The hardware prefetcher does not keep up
// with rows that are short or are accessed in bursts.
class Prefetcher {
 public:
  void advance_to(const void* position) {
    const uintptr_t goal = reinterpret_cast<uintptr_t>(position) + kDistance;
    for (next_ = std::max(next_, goal - kDistance); next_ < goal; next_ += kCacheLine) {
      __builtin_prefetch(
          reinterpret_cast<const void*>(next_));  // NOLINT(performance-no-int-to-ptr)
    }
  }

 private:
  static constexpr uintptr_t kDistance = CpuTuning::kPrefetchBytes;

  uintptr_t next_ = 0;
};

// Writes output rows. An fp32 row is computed in place, unless the slack after it would overwrite
// another task's rows. Other rows go through a buffer.
template <class T>
class RowWriter {
 public:
  RowWriter(T* y, int64_t rows, int64_t length)
      : y_(y), end_(y + rows * length), length_(length), buffer_(1, length) {}

  // `make(row)` fills in the next row.
  template <class Make>
  void write(const Make& make) {
    prefetcher_.advance_to(y_ + length_);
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
  Prefetcher prefetcher_;
};

}  // namespace opgraft::resize
