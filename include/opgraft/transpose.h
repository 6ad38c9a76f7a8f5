// Transposes on the CPU: square matrices in SIMD registers, and NCHW tensors to channels-last.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/math.h>
#include <opgraft/simd.h>

#include <algorithm>
#include <utility>

namespace opgraft {
namespace detail {

// Lane i of the result is lane Picks[i] of the concatenation of `a` and `b`.
template <int... Picks, int N>
Vector<N> shuffle(const Vector<N>& a, const Vector<N>& b) {
#ifdef __clang__
  return {__builtin_shufflevector(a.lanes, b.lanes, Picks...)};
#else
  return {__builtin_shuffle(a.lanes, b.lanes, typename Builtin<int, N>::type{Picks...})};
#endif
}

// Interleaves the lanes of `a` and `b` in groups of `Run`, separately within each `Span` lanes,
// like x86's unpack instructions. `a` gets the low halves and `b` the high halves.
template <int Run, int Span, int N, int... I>
void zip(Vector<N>& a, Vector<N>& b, std::integer_sequence<int, I...>) {
  constexpr auto pick = [](int i) {
    return i / Run % 2 * N + i / Span * Span + i % Span / (2 * Run) * Run + i % Run;
  };
  const Vector<N> low = shuffle<pick(I)...>(a, b);
  b = shuffle<(pick(I) + Span / 2)...>(a, b);
  a = low;
}

template <int Distance, int Run, int Span, int N, int... I>
void zip_rows(Vector<N> (&rows)[N], std::integer_sequence<int, I...> each) {
  ((I & Distance ? void() : zip<Run, Span>(rows[I], rows[I | Distance], each)), ...);
}

}  // namespace detail

// Transposes an N x N matrix, first within groups of four lanes and then by whole groups. Each
// shuffle is one instruction.
template <int N>
void transpose(Vector<N> (&rows)[N]) {
  constexpr std::make_integer_sequence<int, N> each;
  detail::zip_rows<2, 1, 4>(rows, each);
  detail::zip_rows<1, 1, 4>(rows, each);
  if constexpr (N >= 8) detail::zip_rows<4, 4, 8>(rows, each);
  if constexpr (N >= 16) detail::zip_rows<8, 8, 16>(rows, each);
}

// Copies [images, channels, pixels] to [images, pixels, channels], where SIMD vectors can run along
// a pixel's channels.
template <class T>
void copy_to_channels_last(const Cpu& ctx, const T* from, T* to, int64_t images, int channels,
                           int pixels) {
  constexpr int kTileChannels = 16;
  constexpr int kTilePixels = 256;
  const int64_t across = divide_up(pixels, kTilePixels);
  ctx.parallel_for(images * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t image = index / across * channels * pixels;
      const int64_t first = index % across * kTilePixels;
      const int64_t last = std::min<int64_t>(first + kTilePixels, pixels);
      for (int64_t plane = 0; plane < channels; plane += kTileChannels) {
        const int64_t planes = std::min<int64_t>(kTileChannels, channels - plane);
        for (int64_t pixel = first; pixel < last; ++pixel) {
          const T* source = from + image + plane * pixels + pixel;
          T* target = to + image + pixel * channels + plane;
          for (int64_t c = 0; c < planes; ++c) target[c] = source[c * pixels];
        }
      }
    }
  });
}

// An alias, kept for source compatibility.
template <class T>
void interleave(const Cpu& ctx, const T* from, T* to, int64_t images, int channels, int pixels) {
  copy_to_channels_last(ctx, from, to, images, channels, pixels);
}

}  // namespace opgraft
