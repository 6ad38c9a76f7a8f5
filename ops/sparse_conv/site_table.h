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
    for (Probe probe = first_probe(cell);; advance(probe)) {
      Entry& stored = entries_[probe.slot];
#ifdef __CUDA_ARCH__
      const Entry found = atomicCAS(&stored, kEmpty, entry);
      if (found == kEmpty) return probe.slot;
      if (cell_of(found) != cell) continue;
      if (entry < found) atomicMin(&stored, entry);
#else
      if (stored != kEmpty && cell_of(stored) != cell) continue;
      if (entry < stored) stored = entry;
#endif
      return probe.slot;
    }
  }

  // Gives each cell's row, or kNone. A cell may be kNone too. The searches advance together, so
  // that their loads overlap.
  template <int N>
  OPGRAFT_HD void find(const int64_t (&cells)[N], int (&rows)[N]) const {
    Probe probes[N];
    bool is_open[N];
    for (int i = 0; i < N; ++i) {
      probes[i] = first_probe(cells[i]);
      is_open[i] = cells[i] != kNone;
      rows[i] = kNone;
    }
    for (bool is_any_open = true; is_any_open;) {
      Entry found[N];
      for (int i = 0; i < N; ++i) found[i] = is_open[i] ? entries_[probes[i].slot] : kEmpty;
      is_any_open = false;
      for (int i = 0; i < N; ++i) {
        const bool is_match = cell_of(found[i]) == cells[i];
        if (is_match) rows[i] = row_of(found[i]);
        is_open[i] = !is_match && found[i] != kEmpty;
        is_any_open |= is_open[i];
        advance(probes[i]);
      }
    }
  }

 private:
  // After its first slot, each cell follows a random sequence of its own. With linear probing, the
  // runs would merge into clusters, and a kernel lasts as long as its longest search.
  struct Probe {
    int slot;
    uint32_t position;
    uint32_t step;
  };

  OPGRAFT_HD static int64_t cell_of(Entry entry) { return int64_t(entry >> kRowBits); }
  OPGRAFT_HD static int row_of(Entry entry) { return int(entry & ((1 << kRowBits) - 1)); }
  // Maps 32 bits to [0, count).
  OPGRAFT_HD static int scaled(uint32_t bits, int count) {
    return int(uint64_t{bits} * unsigned(count) >> 32);
  }

  OPGRAFT_HD Probe first_probe(int64_t cell) const {
    // Two rounds of Fibonacci hashing. After one, the cells of some lattices would pile up.
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    constexpr auto kGoldenRatio32 = uint32_t(kGoldenRatio >> 32);
    const auto mixed = uint32_t(uint64_t(cell) / kRun * kGoldenRatio >> 32);
    const uint32_t hash = (mixed ^ mixed >> 16) * kGoldenRatio32;
    return {scaled(hash, slots_ / kRun) * kRun + int(uint64_t(cell) % kRun), hash,
            (mixed + uint32_t(cell) * kGoldenRatio32) | 1};
  }

  OPGRAFT_HD void advance(Probe& probe) const {
    // A linear congruential generator. With this factor and an odd step it takes every value, so
    // the search can reach every slot.
    probe.position = probe.position * 0x915f77f5 + probe.step;
    probe.slot = scaled(probe.position, slots_);
  }

  Entry* entries_;
  int slots_;
};

}  // namespace opgraft::sparse
