// A hash table from a grid's cells to rows, with open addressing. Its size follows the number of
// rows in use, whatever the grid's volume. On CUDA, any number of threads may insert at once.
#pragma once

#include "geometry.h"

namespace opgraft::sparse {

class SiteTable {
 public:
  // The cell is in the high bits and the row in the low ones, so that of two entries for one cell
  // the lesser has the earlier row.
  using Entry = unsigned long long;
  static constexpr Entry kEmpty = ~Entry{0};

  // Runs of this many cells hash to consecutive slots, which fill one 32-byte sector. A kernel's
  // taps along the last axis then mostly read the same sector.
  static constexpr int kRun = 4;

  // `slots` is a positive multiple of kRun, and more than the number of cells that are inserted.
  OPGRAFT_HD SiteTable(Entry* entries, int slots) : entries_(entries), slots_(slots) {}

  OPGRAFT_HD int slots() const { return slots_; }
  OPGRAFT_HD void clear(int slot) const { entries_[slot] = kEmpty; }
  OPGRAFT_HD int row_at(int slot) const { return row_of(entries_[slot]); }

  // Keeps the earliest row of each cell. Returns the cell's slot.
  OPGRAFT_HD int insert(int64_t cell, int row) const {
    const Entry entry = Entry(cell) << kRowBits | row;
    for (int slot = first_slot(cell);; slot = next(slot)) {
#ifdef __CUDA_ARCH__
      const Entry found = atomicCAS(entries_ + slot, kEmpty, entry);
      if (found == kEmpty) return slot;
      if (cell_of(found) != cell) continue;
      if (entry < found) atomicMin(entries_ + slot, entry);
#else
      if (entries_[slot] != kEmpty && cell_of(entries_[slot]) != cell) continue;
      if (entry < entries_[slot]) entries_[slot] = entry;
#endif
      return slot;
    }
  }

  // The cell's row, or kNone.
  OPGRAFT_HD int find(int64_t cell) const {
    for (int slot = first_slot(cell);; slot = next(slot)) {
      const Entry found = entries_[slot];
      if (cell_of(found) == cell) return row_of(found);
      if (found == kEmpty) return kNone;
    }
  }

 private:
  OPGRAFT_HD static int64_t cell_of(Entry entry) { return int64_t(entry >> kRowBits); }
  OPGRAFT_HD static int row_of(Entry entry) { return int(entry & ((1 << kRowBits) - 1)); }
  OPGRAFT_HD int next(int slot) const { return slot + 1 == slots_ ? 0 : slot + 1; }

  OPGRAFT_HD int first_slot(int64_t cell) const {
    // Two rounds of Fibonacci hashing. After one, the cells of some lattices would pile up.
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t mixed = uint64_t(cell) / kRun * kGoldenRatio;
    const uint64_t hash = (mixed ^ mixed >> 32) * kGoldenRatio >> 32;
    return int(hash * unsigned(slots_ / kRun) >> 32) * kRun + int(uint64_t(cell) % kRun);
  }

  Entry* entries_;
  int slots_;
};

}  // namespace opgraft::sparse
