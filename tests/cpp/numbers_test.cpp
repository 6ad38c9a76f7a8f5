// The host's 16-bit conversions, the exponential, the sigmoid, and interval arithmetic.
#include <gtest/gtest.h>
#include <opgraft/math.h>

#include <random>

#include "core/range.h"

using namespace opgraft;

namespace {

// Each value survives, and each midpoint between neighbours goes to the even one.
template <class T>
void test_rounding(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const float value = bit_cast<T>(bits);
    ASSERT_EQ(T(value).bits, bits);
    ASSERT_EQ(T(-value).bits, bits | 0x8000);
    if (bits + 1 == infinity) break;
    const float middle = value + (bit_cast<T>(uint16_t(bits + 1)) - value) / 2;
    ASSERT_EQ(T(middle).bits, bits + bits % 2);
    ASSERT_EQ(T(std::nextafter(middle, 0.0F)).bits, bits);
    ASSERT_EQ(T(std::nextafter(middle, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(T(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isinf(float{bit_cast<T>(infinity)}));
  EXPECT_TRUE(std::isnan(float{T(NAN)}));
}

}  // namespace

TEST(Half, HasTheBitsOfIeeeFp16) {
  EXPECT_EQ(half(1.0F).bits, 0x3c00);
  EXPECT_EQ(half(65519.0F).bits, 0x7bff);
  EXPECT_EQ(half(65520.0F).bits, 0x7c00);
  EXPECT_EQ(float{bit_cast<half>(uint16_t{1})}, 0x1p-24F);
}

TEST(Half, RoundsToNearestEven) { test_rounding<half>(0x7c00); }

TEST(Bfloat16, HasTheUpperBitsOfFp32) { EXPECT_EQ(bfloat16(1.0F).bits, 0x3f80); }

TEST(Bfloat16, RoundsToNearestEven) { test_rounding<bfloat16>(0x7f80); }

TEST(Exponential, IsWithinTwoUlp) {
  for (int step = -87000; step < 88700; ++step) {
    const float x = float(step) / 1000;
    const auto exact = float(std::exp(double{x}));
    ASSERT_LE(std::abs(exponential(x) - exact), 2 * (std::nextafter(exact, INFINITY) - exact))
        << "at " << x;
  }
}

TEST(Exponential, HandlesExtremes) {
  EXPECT_EQ(exponential(-INFINITY), 0);
  EXPECT_TRUE(std::isinf(exponential(100)));
  EXPECT_TRUE(std::isnan(exponential(NAN)));
}

TEST(Sigmoid, IsWithinThreeUlp) {
  for (int step = -87000; step < 100000; ++step) {
    const float x = float(step) / 1000;
    const double exact = 1 / (1 + std::exp(-double{x}));
    ASSERT_LE(std::abs(sigmoid(x) - exact), 3 * (std::nextafter(float(exact), 2.0F) - float(exact)))
        << "at " << x;
  }
}

TEST(Sigmoid, HandlesExtremes) {
  for (const float far : {89.0F, 1e30F, INFINITY}) {
    EXPECT_EQ(sigmoid(far), 1) << "at " << far;
    EXPECT_EQ(sigmoid(-far), 0) << "at " << -far;
  }
  EXPECT_TRUE(std::isnan(sigmoid(NAN)));
}

TEST(Range, ContainsEveryResult) {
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
        ASSERT_EQ(one.is_exact(), y != 0 || code < OPGRAFT_FLOOR_DIV) << "in round " << round;
        if (!one.is_exact()) continue;
        ASSERT_LE(whole.low, one.low) << "in round " << round;
        ASSERT_LE(one.low, whole.high) << "in round " << round;
      }
    }
  }
}

TEST(Range, StaysInexactAfterOverflow) {
  const Range huge = apply(OPGRAFT_PRODUCT, Range::exactly(int64_t{1} << 62), Range::exactly(8));
  EXPECT_FALSE(huge.is_exact());
  EXPECT_FALSE(apply(OPGRAFT_FLOOR_DIV, huge, Range::exactly(1024)).is_exact());
}
