// Transposes on the CPU: squares in registers, and planes to channels-last.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/math.h>
#include <opgraft/simd.h>

#include <algorithm>
#include <utility>

namespace opgraft {
namespace detail {

// Lane i comes from `a`'s lane Picks[i], where `b`'s lanes follow `a`'s.
template <int... Picks, int N>
Vector<N> shuffle(const Vector<N>& a, const Vector<N>& b) {
#ifdef __clang__
  return {__builtin_shufflevector(a.lanes, b.lanes, Picks...)};
#else
  return {__builtin_shuffle(a.lanes, b.lanes, typename Builtin<int, N>::type{Picks...})};
#endif
}

// Deals the lanes of `a` and `b` in turn, `Run` at a time, within each `Span` of lanes.
template <int Run, int Span, int N, int... I>
void zip(Vector<N>& a, Vector<N>& b, std::integer_sequence<int, I...>) {
  constexpr auto pick = [](int i) {
    return i / Run % 2 * N + i / Span * Span + i % Span / (2 * Run) * Run + i % Run;
  };
  const Vector<N> low = shuffle<pick(I)...>(a, b);
  b = shuffle<(pick(I) + Span / 2)...>(a, b);
  a = low;
}

template <int Apart, int Run, int Span, int N, int... I>
void zip_rows(Vector<N> (&rows)[N], std::integer_sequence<int, I...> each) {
  ((I & Apart ? void() : zip<Run, Span>(rows[I], rows[I | Apart], each)), ...);
}

}  // namespace detail

// In steps that are each one instruction: within four lanes, and then by whole fours.
template <int N>
void transpose(Vector<N> (&rows)[N]) {
  constexpr std::make_integer_sequence<int, N> each;
  detail::zip_rows<2, 1, 4>(rows, each);
  detail::zip_rows<1, 1, 4>(rows, each);
  if constexpr (N >= 8) detail::zip_rows<4, 4, 8>(rows, each);
  if constexpr (N >= 16) detail::zip_rows<8, 8, 16>(rows, each);
}

// In channels-last, a pixel's channels fill vectors.
template <class T>
void interleave(const Cpu& ctx, const T* from, T* to, int64_t images, int channels, int pixels) {
  constexpr int kSide = 16;
  constexpr int kPixels = 256;
  const int64_t across = divide_up(pixels, kPixels);
  ctx.parallel_for(images * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t image = index / across * channels * pixels;
      const int64_t first = index % across * kPixels;
      const int64_t last = std::min<int64_t>(first + kPixels, pixels);
      for (int64_t plane = 0; plane < channels; plane += kSide) {
        const int64_t planes = std::min<int64_t>(kSide, channels - plane);
        for (int64_t pixel = first; pixel < last; ++pixel) {
          const T* source = from + image + plane * pixels + pixel;
          T* target = to + image + pixel * channels + plane;
          for (int64_t c = 0; c < planes; ++c) target[c] = source[c * pixels];
        }
      }
    }
  });
}

}  // namespace opgraft
