// The CUDA kernel. Each position has a plane of its own, so loads coalesce only along a window's
// rows, while stores coalesce only along the positions. Shared memory transposes between the two.
#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::correlation {
namespace {

constexpr int kPositions = CudaTuning::kBlockPositions;
constexpr int kMaxSide = CudaTuning::kMaxStagedSide;
// The padding spreads a window's points over the banks.
constexpr int kPitch = kPositions + 1;

// Samples one column of a window, from the top, to every kPitch-th element of `points`. All lanes
// of a warp call it together.
template <class T>
__device__ void sample_column(const Window<T>& at, int side, int column, float* points) {
  constexpr int kRows = CudaTuning::kRowsInFlight;
  float above = 0;
  for (int first = 0; first <= side; first += kRows) {
    T left[kRows];
    T right[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      left[i] = at(::min(first + i, side), column);
      right[i] = at(::min(first + i, side), column + 1);
    }
    __syncwarp();  // Keeps the compiler from moving the loads down to their uses.
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i;
      const float below = at.across.blend(left[i], right[i]);
      if (row > 0 && row <= side) points[(row - 1) * kPitch] = at.down.blend(above, below);
      above = below;
    }
  }
}

// threadIdx.y is a position, and threadIdx.x a column of its window.
template <class T, class Coordinate>
__global__ void __launch_bounds__(kPositions* kMaxSide)
    look_up_windows(const __grid_constant__ Problem<T, Coordinate> p) {
  extern __shared__ float tile[];  // [point][position]
  const int side = p.side();
  const int level = blockIdx.y;
  const int64_t first = int64_t{blockIdx.x} * kPositions;
  const auto count = int(::min(int64_t{kPositions}, p.positions - first));

  pdl_wait();
  // Threads past the last position repeat it.
  const Window<T> window = p.window(first + ::min(int(threadIdx.y), count - 1), level);
  sample_column(window, side, threadIdx.x, tile + threadIdx.x * side * kPitch + threadIdx.y);
  __syncthreads();

  const int thread = threadIdx.y * side + threadIdx.x;
  if (const int position = thread % kPositions; position < count) {
    T* y = p.output(first + position, level);
    for (int point = thread / kPositions; point < p.area(); point += side) {
      y[point * p.pixels] = T(tile[point * kPitch + position]);
    }
  }
}

}  // namespace

template <class T, class Coordinate>
void look_up(const Cuda& ctx, const Problem<T, Coordinate>& p) {
  if (p.side() > kMaxSide) return ctx.for_each(p.positions * p.num_levels, p);
  const Launch launch{{divide_up(p.positions, kPositions), p.num_levels},
                      {p.side(), kPositions},
                      sizeof(float) * p.area() * kPitch,
                      kProgrammaticDependentLaunch};
  ctx.launch(launch, look_up_windows<T, Coordinate>, p);
}

template void look_up(const Cuda&, const Problem<float, float>&);
template void look_up(const Cuda&, const Problem<half, half>&);
template void look_up(const Cuda&, const Problem<half, float>&);
template void look_up(const Cuda&, const Problem<bfloat16, bfloat16>&);
template void look_up(const Cuda&, const Problem<bfloat16, float>&);

}  // namespace opgraft::correlation
