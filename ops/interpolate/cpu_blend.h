// Weighted sums of whole rows: how the CPU resizes along depth and height.
#pragma once

#include <opgraft/simd.h>

#include "tuning.h"

namespace opgraft::resize {

template <class T>
struct Term {
  const T* row;
  float weight;
};

// Blends kVectors vectors of N elements, from the offset `at` on.
template <int N, int kVectors, class T>
void blend_vectors(const Term<T>* terms, int count, int64_t at, float* out) {
  Vector<N> sums[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    sums[i].load(terms[0].row + at + i * N);
    sums[i].lanes *= terms[0].weight;
  }
  for (int k = 1; k < count; ++k) {
    for (int i = 0; i < kVectors; ++i) {
      Vector<N> values;
      values.load(terms[k].row + at + i * N);
      sums[i].lanes += terms[k].weight * values.lanes;
    }
  }
  for (int i = 0; i < kVectors; ++i) sums[i].store(out + at + i * N);
}

// `out` must not be one of the rows: the last vector overlaps the one before it.
template <int N, class T>
void blend(const Term<T>* terms, int count, int64_t length, float* out) {
  if constexpr (N > 1) {
    if (length < N) return blend<(N > 4 ? 4 : 1)>(terms, count, length, out);
  }
  int64_t at = 0;
  if constexpr (N > 1) {
    constexpr int kVectors = CpuTuning::kBlendVectors;
    for (; at + kVectors * N <= length; at += kVectors * N)
      blend_vectors<N, kVectors>(terms, count, at, out);
  }
  for (; at < length; at += N)
    blend_vectors<N, 1>(terms, count, at + N < length ? at : length - N, out);
}

}  // namespace opgraft::resize
