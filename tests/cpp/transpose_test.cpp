// Squares of every width, also of those that this CPU has no registers for.
#include <opgraft/transpose.h>

#include "check.h"

using namespace opgraft;

namespace {

template <int N>
void test_square() {
  Vector<N> rows[N];
  for (int i = 0; i < N * N; ++i) rows[i / N].lanes[i % N] = float(i);
  transpose(rows);
  for (int i = 0; i < N * N; ++i) CHECK(rows[i % N].lanes[i / N] == float(i));
}

}  // namespace

int main() {
  return run_test([] {
    test_square<4>();
    test_square<8>();
    test_square<16>();
  });
}
