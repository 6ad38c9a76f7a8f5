// The CUDA kernel. Each position has a plane of its own, so loads coalesce only along a window's
// rows, while stores coalesce only along the innermost axis of y. Shared memory transposes between
// the two.
#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::correlation {
namespace {

constexpr int kPositions = CudaTuning::kBlockPositions;
constexpr int kMaxSide = CudaTuning::kMaxStagedSide;
// The padding spreads a window's points over the banks.
constexpr int kPitch = kPositions + 1;

// It has one thread for each position and column.
template <class T, class Coordinate>
__global__ void __launch_bounds__(kPositions* kMaxSide)
    look_up_windows(const __grid_constant__ Problem<T, Coordinate> p) {
  extern __shared__ float tile[];  // [point][position]
  const int side = p.side();
  const int level = blockIdx.y;
  const int64_t first = int64_t{blockIdx.x} * kPositions;
  const auto count = int(::min(int64_t{kPositions}, p.positions - first));

  pdl_wait();
  if (const int position = threadIdx.y; position < count) {
    const int column = threadIdx.x;
    p.window(first + position, level).sample_column(column, [&](int row, float value) {
      tile[(column * side + row) * kPitch + position] = value;
    });
  }
  __syncthreads();

  const int thread = threadIdx.y * side + threadIdx.x;
  if (p.y_channels_last) {
    T* y = p.output(first, level);
    for (int i = thread; i < count * p.area(); i += kPositions * side) {
      const int position = i / p.area();
      const int point = i % p.area();
      y[position * p.channels() + point] = T(tile[point * kPitch + position]);
    }
  } else if (const int position = thread % kPositions; position < count) {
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
