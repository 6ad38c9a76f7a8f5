// The context of a CPU kernel: the host's thread pool, and run-time dispatch on the instruction
// set.
#pragma once

#include <opgraft/context.h>

namespace opgraft {

// `baseline` is what every CPU of the architecture has: SSE2, or NEON.
enum class Isa : uint8_t { baseline, avx2, avx512 };

// The widest instruction set that this CPU has, capped by the environment variable OPGRAFT_CPU_ISA.
Isa best_isa();

#ifdef __x86_64__
#define OPGRAFT_AVX2 "avx2,fma,f16c"
#define OPGRAFT_AVX512 "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"

namespace detail {
template <class Loop>
__attribute__((target(OPGRAFT_AVX2), flatten)) void as_avx2(const Loop& loop) {
  loop();
}
template <class Loop>
__attribute__((target(OPGRAFT_AVX512), flatten)) void as_avx512(const Loop& loop) {
  loop();
}
}  // namespace detail
#endif

// Calls `loop`. It is compiled once for each instruction set, and the version for `best_isa()`
// runs.
template <class Loop>
void vectorized(const Loop& loop) {
#ifdef __x86_64__
  if (best_isa() == Isa::avx512) return detail::as_avx512(loop);
  if (best_isa() == Isa::avx2) return detail::as_avx2(loop);
#endif
  loop();
}

class Cpu : public Context {
 public:
  using Context::Context;

  // Calls `body(begin, end)` on ranges that cover [0, count) and start at multiples of `grain`.
  // The ranges do not depend on the number of threads, so neither does the result.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    split(count, grain, &body, [](const void* erased, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(erased))(begin, end);
    });
  }

  // Calls `body(i)` for each i in [0, count), in any order.
  template <class Body>
  void for_each(int64_t count, const Body& body) const {
    parallel_for(count, kBodiesPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  // Calls `body(i0, i1, ...)` for each element of `view`, in any order.
  template <class T, int Rank, class Body>
  void for_each(const View<T, Rank>& view, const Body& body) const {
    for_each(view.numel(), detail::per_axis(view, body));
  }

  // y[i] = function(x[i]...), for views of one shape and layout.
  template <class T, int Rank, class Function, class... Inputs>
  void map(const View<T, Rank>& y, const Function& function, const Inputs&... x) const {
    parallel_for(y.numel(), kElementsPerTask, [&](int64_t begin, int64_t end) {
      vectorized([&] { map_range(function, end - begin, y.data() + begin, x.data() + begin...); });
    });
  }

 private:
  // The grain sizes of `for_each` and `map`. Larger tasks cost less to schedule, and smaller ones
  // balance better across threads.
  static constexpr int64_t kBodiesPerTask = 1024;
  static constexpr int64_t kElementsPerTask = 32768;

  // Prefetches in software. A long `function` fills the CPU's out-of-order window, which then has
  // too few cache misses in flight.
  template <class Function, class T, class... Inputs>
  static void map_range(Function function, int64_t count, T* __restrict y, const Inputs*... x) {
    constexpr int kChunk = 256 / sizeof(T);
    constexpr int kPrefetchDistance = 8 * kChunk;
    int64_t i = 0;
    for (; i + kChunk <= count; i += kChunk) {
      for (int line = 0; line < kChunk; line += kChunk / 4) {
        (__builtin_prefetch(x + i + line + kPrefetchDistance), ...,
         __builtin_prefetch(y + i + line + kPrefetchDistance));
      }
      for (int j = 0; j < kChunk; ++j) y[i + j] = function(x[i + j]...);
    }
    for (; i < count; ++i) y[i] = function(x[i]...);
  }

  using Range = void (*)(const void* body, int64_t begin, int64_t end);
  void split(int64_t count, int64_t grain, const void* body, Range range) const;
};

}  // namespace opgraft
