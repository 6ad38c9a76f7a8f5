// The CPU kernel. One thread assigns the points to voxels in order, and all write the outputs.
#include <algorithm>

#include "workspace.h"

namespace opgraft::voxel {
namespace {

using Row = CpuWorkspace::Row;

// Puts the frame's voxels into `rows`, and returns how many there are.
template <class T>
int group_points(const Problem<T>& p, const CpuWorkspace& w, int frame, Row* rows) {
  const int begin = frame * p.frames.capacity;
  const int points = p.frames.valid_points(frame);
  const int slots = points * kSlotsPerPoint;
  std::fill_n(w.table, slots, -1);
  int occupied = 0;
  for (int index = begin; index < begin + points; ++index) {
    const Key key = p.grid.key_of(p.points[index]);
    if (key == kNoCell) continue;
    int slot = home_slot(key, slots);
    while (w.table[slot] >= 0 && rows[w.table[slot]].key != key)
      slot = slot + 1 < slots ? slot + 1 : 0;
    if (w.table[slot] < 0) {
      w.table[slot] = occupied;
      rows[occupied++] = {key, index, index, 1};
    } else if (Row& row = rows[w.table[slot]]; row.size < p.max_points) {
      w.next[row.last] = index;
      row.last = index;
      ++row.size;
    }
  }
  return occupied;
}

template <class T>
void write_voxel(const Problem<T>& p, const CpuWorkspace& w, const Row& row, T* voxel) {
  const auto for_each_point = [&](const auto& visit) {
    for (int index = row.first;; index = w.next[index]) {
      visit(p.points[index]);
      if (index == row.last) break;
    }
  };
  if (!p.mean) {
    return for_each_point(
        [&](const T* point) { voxel = std::copy_n(point, p.points.channels, voxel); });
  }
  for (int channel = 0; channel < p.points.channels; ++channel) {
    float sum = 0;
    for_each_point([&](const T* point) { sum += point[channel]; });
    voxel[channel] = sum / float(row.size);
  }
}

}  // namespace

template <class T>
void voxelize(const Cpu& ctx, const Problem<T>& p) {
  const auto w = take<CpuWorkspace>(ctx, p.frames.size, p.frames.capacity);
  int used_rows = 0;
  int most_occupied = 0;
  for (int frame = 0; frame < p.frames.size; ++frame) {
    const int occupied = p.occupied[frame] = group_points(p, w, frame, w.rows + used_rows);
    used_rows += std::min(occupied, p.max_voxels);
    most_occupied = std::max(most_occupied, occupied);
  }
  p.write_count(used_rows, most_occupied);

  ctx.parallel_for(p.rows(), CpuTuning::kRowGrain, [&](int64_t begin, int64_t end) {
    std::fill(p.voxels + begin * p.row_length(), p.voxels + end * p.row_length(), T(0));
    for (auto index = int(begin); index < end; ++index) {
      if (index >= used_rows) {
        p.describe_row(index, -1, kNoCell, 0);
        continue;
      }
      const Row& row = w.rows[index];
      p.describe_row(index, row.first / p.frames.capacity, row.key, row.size);
      write_voxel(p, w, row, p.voxels + index * p.row_length());
    }
  });
}

template void voxelize(const Cpu&, const Problem<float>&);
template void voxelize(const Cpu&, const Problem<half>&);
template void voxelize(const Cpu&, const Problem<bfloat16>&);

}  // namespace opgraft::voxel
