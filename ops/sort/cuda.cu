// Chooses among the CUDA algorithms.
#include "block_sort.cuh"
#include "radix_select.cuh"
#include "radix_sort.cuh"
#include "runs.cuh"

namespace opgraft::sorting {
namespace {

bool is_short(int length) { return length <= CudaTuning::kMaxShortRow; }

bool is_worth_selecting(const SortProblem& p) {
  const bool is_large = int64_t{p.rows} * p.length >= CudaTuning::kMinElementsForLongSelection;
  if (is_short(p.length)) return p.length >= CudaTuning::kMinSelectLength && p.kept <= p.length / 8;
  return is_short(p.kept) || (is_large && p.kept <= p.length / 2);
}

template <class Bits>
void sort_rows(const Cuda& ctx, SortProblem p) {
  if (is_worth_selecting(p)) p = radix_select<Bits>(ctx, p);
  if (is_short(p.length)) return block_sort<Bits>(ctx, p);
  RadixSort<Row<Bits>>(ctx, p.rows, p.length)(ctx, p);
}

template <class Bits>
void find_unique(const Cuda& ctx, const UniqueProblem& p) {
  int* orders = ctx.scratch<int>(int64_t{2} * p.length);
  if (is_short(p.length)) {
    p.sort_rows(orders, [&](const SortProblem& column) { block_sort<Bits>(ctx, column); });
  } else {
    const RadixSort<Row<Bits>> radix_sort(ctx, 1, p.length);
    p.sort_rows(orders, [&](const SortProblem& column) { radix_sort(ctx, column); });
  }
  write_runs<Bits>(ctx, p, orders);
}

}  // namespace

void sort(const Cuda& ctx, const SortProblem& p) {
  p.format.with_bits([&](auto zero) { sort_rows<decltype(zero)>(ctx, p); });
}

void unique(const Cuda& ctx, const UniqueProblem& p) {
  p.format.with_bits([&](auto zero) { find_unique<decltype(zero)>(ctx, p); });
}

}  // namespace opgraft::sorting
