// The scratch memory of each device's kernel. `arrays` lists it once, both for the shape rule to
// reserve and for the kernel to take.
#pragma once

#include "problem.h"
#include "tuning.h"

namespace opgraft::voxel {

struct CpuWorkspace {
  // A voxel, with its points as a linked list.
  struct Row {
    Key key;
    int first;
    int last;
    int size;
  };

  int* table;  // One frame's hash table. A slot has an index into `rows`, or -1.
  Row* rows;   // Also has the current frame's voxels beyond `max_voxels`, so as to count them.
  int* next;   // For each point, the next of its voxel.

  template <class Size, class Visit>
  void arrays(Size frames, Size capacity, const Visit& visit) {
    visit(table, capacity * kSlotsPerPoint);
    visit(rows, frames * capacity);
    visit(next, frames * capacity);
  }
};

struct CudaWorkspace {
  // An entry of the hash table: one voxel.
  struct alignas(16) Slot {
    Key key;
    int first;  // The lowest index among its points.
    int size;
  };
  struct alignas(8) Segment {
    int begin;           // Where the voxel's points are in `members` and in `sorted`.
    int number_in_tile;  // How many voxels start earlier in the tile of its first point.
  };
  struct alignas(8) Membership {
    int slot;     // -1 for a point outside the grid.
    int arrival;  // Its place in the voxel's segment, which differs from run to run.
  };
  struct Counters {
    int members;
    int crowded;
    int rows;
  };

  Slot* slots;
  Segment* segments;        // For each slot.
  Membership* memberships;  // For each point.
  int* members;             // The points, grouped by voxel.
  int* sorted;              // The same, with the first `max_points` of each voxel in order.
  int* crowded;             // The slots that have more than `kCrowded` points.
  int* tile_voxels;         // The voxels that start in each tile, and later their prefix sums.
  int* first_rows;          // For each frame.
  int* row_slots;           // For each used row of the outputs.
  Counters* counters;

  template <class Size, class Visit>
  void arrays(Size frames, Size capacity, const Visit& visit) {
    const Size points = frames * capacity;
    visit(slots, points * kSlotsPerPoint);
    visit(segments, points * kSlotsPerPoint);
    visit(memberships, points);
    visit(members, points);
    visit(sorted, points);
    visit(crowded, points / CudaTuning::kCrowded);
    visit(tile_voxels, frames * (capacity / CudaTuning::kTile + 1) + 1);
    visit(first_rows, frames);
    visit(row_slots, points);
    visit(counters, Size(1));
  }
};

template <class Workspace>
void reserve(Rule& r, Device device, Dim frames, Dim capacity) {
  Workspace().arrays(frames, capacity, [&](auto* array, Dim count) {
    r.scratch<std::remove_pointer_t<decltype(array)>>(select(r.on(device), count, 0));
  });
}

template <class Workspace>
Workspace take(const Context& ctx, int64_t frames, int64_t capacity) {
  Workspace workspace{};
  workspace.arrays(frames, capacity, [&](auto*& array, int64_t count) {
    array = ctx.scratch<std::remove_reference_t<decltype(*array)>>(count);
  });
  return workspace;
}

}  // namespace opgraft::voxel
