// Portable SIMD vectors of floats, built on the compiler's vector extensions.
#pragma once

#include <opgraft/cpu.h>

#include <cstring>
#include <new>
#include <vector>

namespace opgraft {

inline constexpr int kCacheLine = 64;

// Aligns its allocations to a cache line.
template <class T>
struct LineAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), std::align_val_t{kCacheLine}));
  }
  void deallocate(T* data, size_t) { ::operator delete(data, std::align_val_t{kCacheLine}); }
  bool operator==(LineAllocator) const { return true; }
  bool operator!=(LineAllocator) const { return false; }
};

// A SIMD vector that straddles two cache lines takes twice as long to load.
template <class T>
using AlignedArray = std::vector<T, LineAllocator<T>>;

// NOLINTBEGIN(modernize-use-using): an alias would drop the attributes.
template <class T, int N>
struct Builtin {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  // For unaligned loads and stores. GCC would split a memcpy into two halves under AVX2.
  typedef T unaligned __attribute__((vector_size(N * sizeof(T)), aligned(alignof(T)), may_alias));
};
// NOLINTEND(modernize-use-using)

// N floats. The struct is needed because the calling convention for a bare vector type depends on
// the instruction set.
template <int N>
struct Vector {
  using Lanes = typename Builtin<float, N>::type;
  Lanes lanes;

  template <class T>
  void load(const T* from) {
    if constexpr (std::is_same_v<T, float>) {
      lanes = *reinterpret_cast<const typename Builtin<float, N>::unaligned*>(from);
    } else {
      float wide[N];
      for (int i = 0; i < N; ++i) wide[i] = from[i];
      load(wide);
    }
  }
  template <class T>
  void store(T* to) const {
    if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<typename Builtin<float, N>::unaligned*>(to) = lanes;
    } else {
      float wide[N];
      store(wide);
      for (int i = 0; i < N; ++i) to[i] = wide[i];
    }
  }

  // Keeps the first `count` lanes, and sets the others to 0.
  void keep_first(int count) {
    using Bits = typename Builtin<int, N>::type;
    static constexpr int kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Bits indices = *reinterpret_cast<const typename Builtin<int, N>::unaligned*>(kIndices);
    lanes = Lanes(Bits(lanes) & (indices - count) >> 31);
  }

  float sum() const {
    if constexpr (N == 4) {
      return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
    } else {
      Vector<N / 2> halves[2];
      std::memcpy(halves, &lanes, sizeof lanes);
      halves[0].lanes += halves[1].lanes;
      return halves[0].sum();
    }
  }
};

template <int N>
using LaneCount = std::integral_constant<int, N>;

inline int best_lanes() { return best_isa() == Isa::avx512 ? 16 : best_isa() == Isa::avx2 ? 8 : 4; }

namespace detail {
template <class Loop>
__attribute__((flatten)) void as_baseline(const Loop& loop) {
  loop();
}
}  // namespace detail

// Like `vectorized`, but passes `body` the SIMD width in floats as a compile-time constant.
template <class Body>
void with_best_lanes(const Body& body) {
#ifdef __x86_64__
  if (best_lanes() == 16) return detail::as_avx512([&] { body(LaneCount<16>{}); });
  if (best_lanes() == 8) return detail::as_avx2([&] { body(LaneCount<8>{}); });
#endif
  detail::as_baseline([&] { body(LaneCount<4>{}); });
}

}  // namespace opgraft
