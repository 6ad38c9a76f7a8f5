// The kernel for dense sampling of contiguous tensors. Read from global memory, each tap of each
// channel costs a warp one cache lookup per row that it touches, and those lookups, not bandwidth,
// set the pace. So a block takes a tile of points and stages the box that they cover in shared
// memory, four channels at a time.
#pragma once

#include "box.cuh"
#include "interleave.cuh"
#include "tiling.cuh"

namespace opgraft::grid_sample {

// Tuned on an H100.
template <int K, int D>
struct TilePolicy {
  // A thread keeps the weights of all its points in registers, which bounds their number.
  static constexpr int kPoints = K == 4 ? 2 : 4;
  static constexpr int kBlocksPerSm = D == 3 ? 3 : 4;
  // A box in three dimensions is mostly halo. It pays only for eight taps, read in runs of two.
  template <class T>
  static constexpr bool kPays = D == 2 || (K == 2 && sizeof(T) == 2);
};

// Finds the assignment anew, so that the kernel need not keep it in registers.
template <int K, int D, int Points, class T>
__device__ __noinline__ void resample_assigned_nans(const Problem<T>& p,
                                                    const Tiling<D, Points>& tiling) {
  const Assignment mine = tiling.assignment();
  for (int n = 0; n < Points && n * tiling.step() < mine.room; ++n) {
    resample_nans<K, D>(p, mine.image, mine.point + n * tiling.step(), mine.begin, mine.end);
  }
}

// x can be read in aligned runs of `run` pixels. `Channels` is 0, or the number of channels if they
// fit one texel: without the loop over texels, the registers hold one more block.
template <int K, int D, int Channels, class T>
__global__ void __launch_bounds__(kThreads,
                                  resident_blocks(TilePolicy<K, D>::kBlocksPerSm + (Channels > 0)))
    sample_tiles(const __grid_constant__ Problem<T> p,
                 const __grid_constant__ Tiling<D, TilePolicy<K, D>::kPoints> tiling, int run,
                 int capacity, Interleaved<T> interleaved) {
  constexpr int kPoints = TilePolicy<K, D>::kPoints;
  const Assignment mine = tiling.assignment();
  int indices[kPoints];
  for (int n = 0; n < kPoints; ++n) {
    const int offset = n * tiling.step();
    indices[n] = mine.image * p.points + (offset < mine.room ? mine.point + offset : mine.corner);
  }
  Point<D> points[kPoints];
  load_points(p, indices, points);
  Window<K, D> windows[kPoints];
  for (int n = 0; n < kPoints; ++n) windows[n] = {p.axes, points[n]};
  const Box<D> box(windows, run, capacity);

  T* y = advance(p.y_at(mine.image, mine.begin, 0), mine.point);
  const auto sweep_from = [&](const auto& source) {
    return sweep<Channels>(p, source, windows, mine.end - mine.begin, y, tiling.step(), mine.room);
  };
  auto* shared = dynamic_shared<Texel<T>>();
  bool has_nan = false;
  if (box.volume() <= capacity) {
    has_nan = sweep_from(BoxSource<D, T>(p, mine.image, mine.begin, box, run, shared));
  } else if (interleaved.wait()) {
    has_nan = sweep_from(TexelSource<T>(p, mine.image, mine.begin, interleaved));
  } else {
    has_nan = sweep_from(PlaneSource<T>(p, mine.image, mine.begin));
  }
  if (has_nan) resample_assigned_nans<K>(p, tiling);
  interleaved.join();
}

}  // namespace opgraft::grid_sample
