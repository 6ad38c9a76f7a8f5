// The arguments of one call, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/math.h>

#include "keys.h"

namespace opgraft::sorting {

using SortedTypes = Types<float, half, bfloat16, int32_t, int64_t>;

// Sorts x [outer, extent, inner] along its middle axis, and keeps the first results of each row.
struct SortProblem {
  const void* x;
  Format format;
  bool descending;
  int rows;  // outer * inner.
  int extent;
  int inner;
  int kept;
  // The outputs [outer, kept, inner]. Each may be null.
  void* values;
  int64_t* indices;
  int* narrow_indices;
  // If not null, only the elements at these indices [rows, length] are sorted, and their order
  // here decides ties.
  const int* selection;
  int length;
};

// One row of a SortProblem, as the sorting algorithms see it.
template <class Bits>
class Row {
 public:
  using Problem = SortProblem;
  using Key = typename Encoding<Bits>::Key;

  OPGRAFT_HD Row(const SortProblem& p, int row)
      : p_(p),
        encoding_(p.format, p.descending),
        x_(static_cast<const Bits*>(p.x) + start(row, p.extent)),
        first_output_(start(row, p.kept)),
        first_selected_(row * p.length) {}

  OPGRAFT_HD Key key(int position) const { return encoding_.encode(element(index_at(position))); }

  OPGRAFT_HD void write(int rank, Entry<Key> entry) const {
    if (rank >= p_.kept) return;
    const int index = index_at(entry.position);
    const int output = first_output_ + rank * output_stride();
    if (p_.indices) p_.indices[output] = index;
    if (p_.narrow_indices) p_.narrow_indices[output] = index;
    if (p_.values) {
      static_cast<Bits*>(p_.values)[output] =
          encoding_.can_decode(entry.key) ? encoding_.decode(entry.key) : element(index);
    }
  }

 private:
  OPGRAFT_HD int start(int row, int extent) const {
    return p_.inner == 1 ? row * extent : row / p_.inner * extent * p_.inner + row % p_.inner;
  }
  // A single row has dense outputs, even if it is one column of a wider tensor.
  OPGRAFT_HD int output_stride() const { return p_.rows == 1 ? 1 : p_.inner; }
  OPGRAFT_HD int index_at(int position) const {
    return p_.selection ? p_.selection[first_selected_ + position] : position;
  }
  OPGRAFT_HD Bits element(int index) const { return x_[int64_t{index} * p_.inner]; }

  const SortProblem& p_;
  Encoding<Bits> encoding_;
  const Bits* x_;
  int first_output_;
  int first_selected_;
};

// Finds the distinct rows of x [length, width].
struct UniqueProblem {
  const void* x;
  Format format;
  int length;
  int width;
  bool is_padded;
  void* values;
  int64_t* inverse;
  int64_t* counts;
  int64_t* first;
  int32_t* count;

  // Leaves the indices of the rows in ascending order at the start of `orders` [2, length]. It
  // calls `sort` for each column from the last to the first, which works since that is stable.
  template <class Sort>
  void sort_rows(int* orders, const Sort& sort) const {
    SortProblem p{};
    p.format = format;
    p.rows = 1;
    p.extent = p.kept = p.length = length;
    p.inner = width;
    for (int column = width - 1; column >= 0; --column) {
      p.x = static_cast<const char*>(x) + int64_t{column} * format.bytes;
      p.selection = p.narrow_indices;
      p.narrow_indices = orders + (column % 2 == 0 ? 0 : length);
      sort(p);
    }
  }

  // A NaN differs from everything, so each row that has one is distinct.
  template <class Bits>
  OPGRAFT_HD bool rows_differ(int a, int b) const {
    const Encoding<Bits> encoding(format, false);
    for (int column = 0; column < width; ++column) {
      const auto key = encoding.encode(row<Bits>(a)[column]);
      if (key != encoding.encode(row<Bits>(b)[column]) || encoding.is_nan(key)) return true;
    }
    return false;
  }

  // Writes the row `index` of x as the distinct row `number`.
  template <class Bits>
  OPGRAFT_HD void write_row(int number, int index) const {
    Bits* to = static_cast<Bits*>(values) + int64_t{number} * width;
    for (int column = 0; column < width; ++column) to[column] = row<Bits>(index)[column];
    first[number] = index;
  }

  template <class Bits>
  OPGRAFT_HD void write_padding(int number) const {
    Bits* to = static_cast<Bits*>(values) + int64_t{number} * width;
    for (int column = 0; column < width; ++column) to[column] = 0;
    first[number] = counts[number] = 0;
  }

  template <class Bits>
  OPGRAFT_HD const Bits* row(int index) const {
    return static_cast<const Bits*>(x) + int64_t{index} * width;
  }
};

void sort(const Cpu& ctx, const SortProblem& p);
void sort(const Cuda& ctx, const SortProblem& p);
void unique(const Cpu& ctx, const UniqueProblem& p);
void unique(const Cuda& ctx, const UniqueProblem& p);

}  // namespace opgraft::sorting
