// Builds neighbour maps on the CPU. One thread fills the hash table, and all of them search it.
#include <algorithm>

#include "maps.h"

namespace opgraft::sparse {
namespace {

void clear(const SiteTable& table) {
  for (int slot = 0; slot < table.slots(); ++slot) table.clear(slot);
}

void fill_with_none(const NeighbourMap<int32_t>& map, int taps, int first_row) {
  for (int tap = 0; tap < taps; ++tap) {
    std::fill_n(&map(tap, first_row), map.capacity - first_row, kNone);
  }
}

// Returns the number of outputs, which may exceed the capacity.
int number_and_link(const Expansion& p) {
  const SiteTable table = p.table();
  clear(table);
  int outputs = 0;
  for (int row = 0; row < p.input_count.rows(); ++row) {
    for (int index = 0; index < p.geometry.fan_out(); ++index) {
      Target target{};
      const int slot = p.claim(table, row, index, target);
      if (slot == kNone) continue;
      const bool is_new = table.row_at(slot) == row;
      if (is_new) p.slot_rows[slot] = outputs++;
      const int output = p.slot_rows[slot];
      if (output >= p.neighbours.capacity) continue;
      if (is_new) {
        p.fill_padding(output);
        p.outputs.set(output, target.site);
      }
      // Of several rows at one site, the first counts.
      if (p.neighbours(target.tap, output) == kNone) p.neighbours(target.tap, output) = row;
    }
  }
  return outputs;
}

}  // namespace

void build(const Cpu& ctx, const Lookup& p) {
  if (p.neighbours.capacity == 0) return;
  const SiteTable table = p.table();
  clear(table);
  for (int row = 0; row < p.input_count.rows(); ++row) p.insert(table, row);

  ctx.parallel_for(p.output_count.rows(), CpuTuning::kLookupGrain, [&](int64_t begin, int64_t end) {
    for (int z = 0; z < p.geometry.windows[0].taps; ++z) {
      for (int y = 0; y < p.geometry.windows[1].taps; ++y) {
        for (auto row = int(begin); row < end; ++row) p.find_line(table, row, z, y);
      }
    }
  });
  if (p.fills_padding) fill_with_none(p.neighbours, p.geometry.taps(), p.output_count.rows());
}

void build(const Cpu&, const Expansion& p) {
  p.write_count(number_and_link(p));
  const int capacity = p.neighbours.capacity;
  if (!p.fills_padding || capacity == 0) return;
  const int rows = std::max(*p.output_count, 0);
  const int columns = 1 + p.outputs.rank;
  std::fill(p.outputs.data + rows * columns, p.outputs.data + capacity * columns, kNone);
  fill_with_none(p.neighbours, p.geometry.taps(), rows);
}

}  // namespace opgraft::sparse
