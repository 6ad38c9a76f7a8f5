// The arguments of the two ops that build neighbour maps, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>

#include "site_table.h"
#include "tuning.h"

namespace opgraft::sparse {

// A tensor [taps, capacity]: for each tap and each output row, an input row or kNone.
template <class Int>
struct NeighbourMap {
  Int* data;
  int capacity;

  OPGRAFT_HD Int& operator()(int tap, int row) const { return data[int64_t{tap} * capacity + row]; }
};

// sparse_neighbours: the output sites are given, and each looks its neighbours up.
struct Lookup {
  Geometry geometry;
  Indices<const int32_t> inputs;
  Count input_count;
  Indices<const int32_t> outputs;
  Count output_count;
  NeighbourMap<int32_t> neighbours;
  bool fills_padding;
  SiteTable::Entry* entries;

  template <class Int>
  OPGRAFT_HD static Int slots_for(Int rows) {
    return (rows + 1) * (MapTuning::kRunsPerInput * SiteTable::kRun);
  }
  OPGRAFT_HD SiteTable table() const { return {entries, slots_for(input_count.rows())}; }

  OPGRAFT_HD void insert(const SiteTable& table, int row) const {
    const int64_t cell = geometry.input.cell_of(inputs[row]);
    if (cell != kNone) table.insert(cell, row);
  }

  // Looks up the taps along the last axis, for given taps `z` and `y` along the other two.
  OPGRAFT_HD void find_line(const SiteTable& table, int row, int z, int y) const {
    const int length = geometry.windows[2].taps;
    const int first_tap = (z * geometry.windows[1].taps + y) * length;
    const Site site = outputs[row];
    int64_t line = kNone;
    if (geometry.output.cell_of(site) != kNone) {
      line = geometry.input.cell_of(
          {site.batch, {geometry.source(0, site.at[0], z), geometry.source(1, site.at[1], y), 0}});
    }
    constexpr int kTogether = MapTuning::kSearchesInFlight;
    for (int x = 0; x < length; x += kTogether) {
      int64_t cells[kTogether];
      int rows[kTogether];
      for (int i = 0; i < kTogether; ++i) {
        const bool has_tap = line != kNone && x + i < length;
        const int at = has_tap ? geometry.source(2, site.at[2], x + i) : kNone;
        cells[i] = unsigned(at) < unsigned(geometry.input.extents[2]) ? line + at : kNone;
      }
      table.find(cells, rows);
      for (int i = 0; i < kTogether; ++i) {
        if (x + i < length) neighbours(first_tap + x + i, row) = rows[i];
      }
    }
  }
};

// sparse_output_sites: each input claims the outputs that it feeds. A "candidate" is one input with
// one of its `fan_out()` targets, and outputs are numbered in the order of their first candidates.
struct Expansion {
  Geometry geometry;
  Indices<const int32_t> inputs;
  Count input_count;
  Indices<int32_t> outputs;
  int32_t* output_count;
  NeighbourMap<int32_t> neighbours;
  bool fills_padding;
  // No more outputs than this can exist, at any count.
  int max_outputs;
  SiteTable::Entry* entries;
  // For each slot of the table, its output row.
  int32_t* slot_rows;

  template <class Int>
  OPGRAFT_HD static Int slots_for(Int outputs) {
    return (outputs / MapTuning::kOutputsPerRun + 1) * SiteTable::kRun;
  }
  OPGRAFT_HD int candidates() const { return input_count.rows() * geometry.fan_out(); }
  OPGRAFT_HD SiteTable table() const {
    const int bound = candidates();
    return {entries, slots_for(bound < max_outputs ? bound : max_outputs)};
  }

  // Returns the slot of the target's cell, or kNone if there is no such target.
  OPGRAFT_HD int claim(const SiteTable& table, int row, int index, Target& target) const {
    const Site site = inputs[row];
    if (geometry.input.cell_of(site) == kNone) return kNone;
    target = geometry.target(site, index);
    const int64_t cell = geometry.output.cell_of(target.site);
    return cell == kNone ? kNone : table.insert(cell, row);
  }

  // After an overflow, here or in an earlier layer, the count is minus the rows that were needed.
  OPGRAFT_HD void write_count(int needed) const {
    const int given = *input_count.value;
    if (input_count.has_overflowed()) {
      *output_count = given < 0 ? given : -given;
    } else {
      *output_count = needed > neighbours.capacity ? -needed : needed;
    }
  }

  OPGRAFT_HD void fill_padding(int row) const {
    outputs.set(row, {kNone, {kNone, kNone, kNone}});
    for (int tap = 0; tap < geometry.taps(); ++tap) neighbours(tap, row) = kNone;
  }
};

// The most thread blocks that number the outputs. Each has a word of the workspace.
inline constexpr int kMaxNumberingBlocks = 512;

void build(const Cpu& ctx, const Lookup& p);
void build(const Cuda& ctx, const Lookup& p);
void build(const Cpu& ctx, const Expansion& p);
void build(const Cuda& ctx, const Expansion& p);

}  // namespace opgraft::sparse
