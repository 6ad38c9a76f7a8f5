// Weighted sums of whole rows: how the CPU resizes along depth and height.
#pragma once

#include <opgraft/opgraft.h>

#include <algorithm>

namespace opgraft::resize {

template <class T>
struct Term {
  const T* row;
  float weight;
};

// Elements [at, at + N). With N fixed, the sums stay in vector registers.
template <int N, class From, class To>
void blend_piece(const Term<From>* terms, int count, int64_t at, To* __restrict out) {
  float sums[N];
#pragma GCC unroll 4
  for (int i = 0; i < N; ++i) sums[i] = terms[0].weight * terms[0].row[at + i];
  for (int k = 1; k < count; ++k) {
    const Term<From> term = terms[k];
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) sums[i] += term.weight * term.row[at + i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < N; ++i) out[at + i] = sums[i];
}

// `out` must not be one of the rows: the last piece overlaps the one before it.
template <class From, class To>
void blend(const Term<From>* terms, int count, int64_t length, To* out) {
  vectorized([=] {
    int64_t at = 0;
    if (length < 16) {
      for (; at + 4 <= length; at += 4) blend_piece<4>(terms, count, at, out);
      for (; at < length; ++at) blend_piece<1>(terms, count, at, out);
      return;
    }
    for (; at + 64 <= length; at += 64) blend_piece<64>(terms, count, at, out);
    for (; at < length; at += 16) blend_piece<16>(terms, count, std::min(at, length - 16), out);
  });
}

}  // namespace opgraft::resize
