// Squares of every width, also of those that this CPU has no registers for.
#include <gtest/gtest.h>
#include <opgraft/transpose.h>

using namespace opgraft;

namespace {

template <int N>
void test_square() {
  Vector<N> rows[N];
  for (int i = 0; i < N * N; ++i) rows[i / N].lanes[i % N] = float(i);
  transpose(rows);
  for (int i = 0; i < N * N; ++i) EXPECT_EQ(float{rows[i % N].lanes[i / N]}, float(i));
}

}  // namespace

TEST(Transpose, FourLanes) { test_square<4>(); }
TEST(Transpose, EightLanes) { test_square<8>(); }
TEST(Transpose, SixteenLanes) { test_square<16>(); }
