// The host's 16-bit conversions, the exponential, the sigmoid, and interval arithmetic.
#include <opgraft/math.h>

#include <random>

#include "check.h"
#include "core/range.h"

using namespace opgraft;

namespace {

// Each value survives, and each midpoint between neighbours goes to the even one.
template <class T>
void test_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float value = bit_cast<T>(bits);
    CHECK(T(value).bits == bits && T(-value).bits == (bits | 0x8000));
    if (bits + 1 == infinity) break;
    const float middle = value + (bit_cast<T>(uint16_t(bits + 1)) - value) / 2;
    CHECK(T(middle).bits == bits + bits % 2);
    CHECK(T(std::nextafter(middle, 0.0F)).bits == bits);
    CHECK(T(std::nextafter(middle, INFINITY)).bits == bits + 1);
  }
  CHECK(T(INFINITY).bits == infinity && std::isinf(float{bit_cast<T>(infinity)}));
  CHECK(std::isnan(float{T(NAN)}));
}

void test_exponential() {
  for (int step = -87000; step < 88700; ++step) {
    const float x = float(step) / 1000;
    const auto exact = float(std::exp(double{x}));
    CHECK(std::abs(exponential(x) - exact) <= 2 * (std::nextafter(exact, INFINITY) - exact));
  }
  CHECK(exponential(-INFINITY) == 0 && std::isinf(exponential(100)) &&
        std::isnan(exponential(NAN)));
}

void test_sigmoid() {
  for (int step = -87000; step < 100000; ++step) {
    const float x = float(step) / 1000;
    const double exact = 1 / (1 + std::exp(-double{x}));
    CHECK(std::abs(sigmoid(x) - exact) <= 3 * (std::nextafter(float(exact), 2.0F) - float(exact)));
  }
  for (const float far : {89.0F, 1e30F, INFINITY}) CHECK(sigmoid(far) == 1 && sigmoid(-far) == 0);
  CHECK(std::isnan(sigmoid(NAN)));
}

void test_ranges_hold_every_result() {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose.
  const auto draw = [&] {
    const int64_t low = int64_t(random() % 13) - 6;
    return Range{low, low + int64_t(random() % 5)};
  };
  for (int round = 0; round < 5000; ++round) {
    const int32_t code = round % 9;
    const Range a = draw();
    const Range b = draw();
    const Range whole = apply(code, a, b);
    for (int64_t x = a.low; x <= a.high; ++x) {
      for (int64_t y = b.low; y <= b.high; ++y) {
        const Range one = apply(code, Range::exactly(x), Range::exactly(y));
        CHECK(one.is_exact() == (y != 0 || code < OPGRAFT_FLOOR_DIV));
        CHECK(!one.is_exact() || (whole.low <= one.low && one.low <= whole.high));
      }
    }
  }
  const Range huge = apply(OPGRAFT_PRODUCT, Range::exactly(int64_t{1} << 62), Range::exactly(8));
  CHECK(!huge.is_exact() && !apply(OPGRAFT_FLOOR_DIV, huge, Range::exactly(1024)).is_exact());
}

}  // namespace

int main() {
  return run_test([] {
    CHECK(half(1.0F).bits == 0x3c00 && half(65519.0F).bits == 0x7bff &&
          half(65520.0F).bits == 0x7c00);
    CHECK(bit_cast<half>(uint16_t{1}) == 0x1p-24F && bfloat16(1.0F).bits == 0x3f80);
    test_rounding<half>(0x7c00);
    test_rounding<bfloat16>(0x7f80);
    test_exponential();
    test_sigmoid();
    test_ranges_hold_every_result();
  });
}
