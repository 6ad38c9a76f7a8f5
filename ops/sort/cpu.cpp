// The CPU kernels. An entry's position breaks ties, which makes any sort of entries stable.
#include <algorithm>

#include "problem.h"
#include "tuning.h"

namespace opgraft::sorting {
namespace {

template <class Bits>
using EntryOf = Entry<typename Row<Bits>::Key>;

template <class Bits>
void sort_row(const SortProblem& p, int number, EntryOf<Bits>* entries) {
  const auto is_before = [](const EntryOf<Bits>& a, const EntryOf<Bits>& b) {
    if constexpr (sizeof(a.key) == 4) {
      return (uint64_t{a.key} << 32 | uint32_t(a.position)) <
             (uint64_t{b.key} << 32 | uint32_t(b.position));
    } else {
      return a.key < b.key || (a.key == b.key && a.position < b.position);
    }
  };
  const Row<Bits> row(p, number);
  for (int i = 0; i < p.length; ++i) entries[i] = {row.key(i), i};
  std::nth_element(entries, entries + p.kept, entries + p.length, is_before);
  std::sort(entries, entries + p.kept, is_before);
  for (int i = 0; i < p.kept; ++i) row.write(i, entries[i]);
}

template <class Bits>
void find_unique(const Cpu& ctx, const UniqueProblem& p) {
  int* order = ctx.scratch<int>(int64_t{2} * p.length);
  auto* entries = ctx.scratch<EntryOf<Bits>>(p.length);
  p.sort_rows(order, [&](const SortProblem& column) { sort_row<Bits>(column, 0, entries); });
  int count = 0;
  for (int i = 0; i < p.length; ++i) {
    if (i == 0 || p.rows_differ<Bits>(order[i - 1], order[i])) {
      p.write_row<Bits>(count, order[i]);
      p.counts[count++] = 0;
    }
    ++p.counts[count - 1];
    p.inverse[order[i]] = count - 1;
  }
  *p.count = count;
  for (int i = count; p.is_padded && i < p.length; ++i) p.write_padding<Bits>(i);
}

}  // namespace

void sort(const Cpu& ctx, const SortProblem& p) {
  p.format.with_bits([&](auto zero) {
    using Bits = decltype(zero);
    auto* entries = ctx.scratch<EntryOf<Bits>>(int64_t{p.rows} * p.length);
    const int64_t grain = divide_up(CpuTuning::kElementsPerTask, p.length);
    ctx.parallel_for(p.rows, grain, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        sort_row<Bits>(p, int(row), entries + begin * p.length);
      }
    });
  });
}

void unique(const Cpu& ctx, const UniqueProblem& p) {
  p.format.with_bits([&](auto zero) { find_unique<decltype(zero)>(ctx, p); });
}

}  // namespace opgraft::sorting
