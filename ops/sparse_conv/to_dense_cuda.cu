// The CUDA kernels of sparse_to_dense.
#include "grid_stride.cuh"
#include "to_dense.h"

namespace opgraft::sparse {
namespace {

template <class T>
__global__ void clear_cells(Densification<T> p) {
  follow_previous_kernel();
  for_each_index(p.cells(), [&](int cell) { p.clear(cell); });
}

template <class T>
__global__ void claim_cells(Densification<T> p) {
  follow_previous_kernel();
  for_each_index(p.count.rows(), [&](int row) { p.claim(row); });
}

// A thread moves one 32-byte sector of a row. A warp's stores go to consecutive cells.
template <class T>
constexpr int kSectorChannels = 32 / sizeof(T);

template <class T>
__global__ void write_cells(Densification<T> p, FastDivmod volume) {
  follow_previous_kernel();
  constexpr int kChannels = kSectorChannels<T>;
  const T background(p.count.background());
  for (int first = int(blockIdx.y) * kChannels; first < p.channels;
       first += int(gridDim.y) * kChannels) {
    for_each_index(p.cells(), [&](int cell) {
      const int row = p.rows[cell];
      int batch = cell;
      const int offset = volume.divmod(batch);
      T* to = p.y + (int64_t{batch} * p.channels + first) * p.volume + offset;
      const T* from = p.features + int64_t{row} * p.channels + first;
      if (first + kChannels <= p.channels) {
        T values[kChannels];
        for (T& value : values) value = background;
        if (row != kMaxRows) {
          for (int i = 0; i < kChannels; ++i) values[i] = from[i];
        }
        for (int i = 0; i < kChannels; ++i, to += p.volume) *to = values[i];
        return;
      }
#pragma unroll 1
      for (int i = 0; i < p.channels - first; ++i, to += p.volume) {
        *to = row == kMaxRows ? background : from[i];
      }
    });
  }
}

}  // namespace

template <class T>
void densify(const Cuda& ctx, const Densification<T>& p) {
  ctx.launch(grid_for(p.cells()), clear_cells<T>, p);
  ctx.launch(grid_for(p.count.capacity), claim_cells<T>, p);
  const int sectors = std::min(divide_up(p.channels, kSectorChannels<T>), kWarp);
  ctx.launch(grid_for(p.cells(), sectors), write_cells<T>, p, FastDivmod(p.volume));
}

template void densify(const Cuda&, const Densification<float>&);
template void densify(const Cuda&, const Densification<half>&);
template void densify(const Cuda&, const Densification<bfloat16>&);

}  // namespace opgraft::sparse
