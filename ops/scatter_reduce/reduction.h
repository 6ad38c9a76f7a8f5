// The arithmetic of a reduction, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/math.h>

#include <limits>

namespace opgraft::reducing {

// The type in which elements of T are combined.
template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, T, float>;

// A NaN wins in `max` and `min`, as in PyTorch. torch_scatter skips it.
enum class Operation : uint8_t { sum, product, max, min, max_skipping_nan, min_skipping_nan };

// Integers wrap around, which C++ defines only for the unsigned types.
template <class A>
OPGRAFT_HD auto wrapping(A value) {
  if constexpr (std::is_integral_v<A>) {
    return std::make_unsigned_t<A>(value);
  } else {
    return value;
  }
}

template <class A>
OPGRAFT_HD bool is_nan(A value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

struct Reduction {
  Operation operation;
  bool is_mean;
  bool includes_self;
  bool rounds_down;  // For the mean of integers. Otherwise it rounds towards zero.

  template <class A>
  OPGRAFT_HD A identity() const {
    using Limits = std::numeric_limits<A>;
    constexpr A kHighest = Limits::has_infinity ? Limits::infinity() : Limits::max();
    constexpr A kLowest = Limits::has_infinity ? -kHighest : Limits::lowest();
    if (operation == Operation::sum) return includes_self ? -A{} : A{};  // x + -0 keeps x's sign.
    if (operation == Operation::product) return 1;
    const bool is_max = operation == Operation::max || operation == Operation::max_skipping_nan;
    return is_max ? kLowest : kHighest;
  }

  // Calls `body` with a function that combines a total and a term. So a loop inside `body` tests
  // the operation only once.
  template <class A, class Body>
  OPGRAFT_HD void with_combiner(const Body& body) const {
    switch (operation) {
      case Operation::sum:
        return body([](A total, A term) { return A(wrapping(total) + wrapping(term)); });
      case Operation::product:
        return body([](A total, A term) { return A(wrapping(total) * wrapping(term)); });
      case Operation::max:
        return body([](A total, A term) { return term > total || is_nan(term) ? term : total; });
      case Operation::min:
        return body([](A total, A term) { return term < total || is_nan(term) ? term : total; });
      case Operation::max_skipping_nan:
        return body([](A total, A term) { return term > total ? term : total; });
      case Operation::min_skipping_nan:
        return body([](A total, A term) { return term < total ? term : total; });
    }
  }

  // Turns N inputs into outputs, given the totals of their `count` terms, which must be at least 1.
  template <int N, class T>
  OPGRAFT_HD void finish(Accumulator<T>* totals, int count, T* values) const {
    using A = Accumulator<T>;
    if (includes_self) {
      with_combiner<A>([&](auto combine) {
        for (int i = 0; i < N; ++i) totals[i] = combine(A(values[i]), totals[i]);
      });
    }
    if (is_mean) {
      for (int i = 0; i < N; ++i) totals[i] = divided(totals[i], A(count) + A(includes_self));
    }
    for (int i = 0; i < N; ++i) values[i] = T(totals[i]);
  }

 private:
  template <class A>
  OPGRAFT_HD A divided(A total, A count) const {
    const A quotient = total / count;
    if constexpr (std::is_integral_v<A>)
      return quotient - A{rounds_down && quotient * count > total};
    return quotient;
  }
};

}  // namespace opgraft::reducing
