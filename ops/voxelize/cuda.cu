// The CUDA kernels that write the outputs, and the launches of all. Each kernel starts while the
// one before it still runs, and calls `pdl_wait` before it reads the workspace.
#include <algorithm>

#include "ordering.cuh"

namespace opgraft::voxel {
namespace {

// The block zeroes `count` elements, with 16-byte stores.
template <class T>
__device__ void clear_by_block(T* data, int count) {
  const int head = ::min((kPack<T> - misalignment(data)) % kPack<T>, count);
  const int packs = (count - head) / kPack<T>;
  const int tail = head + packs * kPack<T>;
  for (int i = threadIdx.x; i < packs; i += kTile) reinterpret_cast<uint4*>(data + head)[i] = {};
  if (threadIdx.x < head) data[threadIdx.x] = T(0);
  if (threadIdx.x < count - tail) data[tail + threadIdx.x] = T(0);
  __syncthreads();
}

// Writes one channel of one row. It sums in the points' order, as the CPU does.
template <class T>
__device__ void write_channel(const Problem<T>& p, const CudaWorkspace& w, int row, int channel) {
  T* voxel = p.voxels + row * p.row_length() + channel;
  if (row >= w.counters->rows) {
    if (channel == 0) p.describe_row(row, -1, kNoCell, 0);
    if (p.mean) *voxel = T(0);
    return;
  }

  const int slot = w.row_slots[row];
  const Slot entry = w.slots[slot];
  const int* sorted = w.sorted + w.segments[slot].begin;
  const int size = ::min(entry.size, p.max_points);
  if (channel == 0) p.describe_row(row, entry.first / p.frames.capacity, entry.key, size);
  constexpr int kInFlight = CudaTuning::kLoadsInFlight;
  float sum = 0;
  for (int first = 0; first < size; first += kInFlight) {
    T values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      values[i] = first + i < size ? p.points[sorted[first + i]][channel] : T(0);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sum += float(values[i]);
      if (!p.mean && first + i < size) voxel[(first + i) * p.points.channels] = values[i];
    }
  }
  if (p.mean) *voxel = sum / float(size);
}

// A block zeroes its own rows just before it writes their points, so that those scattered stores
// find their lines in the cache.
template <class T>
__global__ void __launch_bounds__(kTile)
    write_rows(Problem<T> p, CudaWorkspace w, int rows_per_block, FastDivmod channels) {
  const int first = blockIdx.x * rows_per_block;
  const int rows = ::min(rows_per_block, p.rows() - first);
  if (!p.mean) clear_by_block(p.voxels + first * p.row_length(), int(rows * p.row_length()));
  pdl_wait();
  for (int i = threadIdx.x; i < rows * channels; i += kTile) {
    int row = i;
    const int channel = channels.divmod(row);
    write_channel(p, w, first + row, channel);
  }
}

}  // namespace

template <class T>
void voxelize(const Cuda& ctx, const Problem<T>& p) {
  if (p.frames.size == 0) return clear(ctx, p.count, 1);
  const auto w = take<CudaWorkspace>(ctx, p.frames.size, p.frames.capacity);
  const Extent3 tiles(std::max(divide_up(p.frames.capacity, kTile), 1), p.frames.size);
  const auto overlapped = [](Extent3 blocks) {
    return Launch{blocks, kTile, 0, kProgrammaticDependentLaunch};
  };
  ctx.launch({tiles, kTile}, clear_tables, p.frames, w);
  ctx.launch(overlapped(tiles), insert_points<T>, p.frames, p.grid, p.points, w);
  ctx.launch(overlapped(tiles), allocate_segments, p.frames, w);
  ctx.launch(overlapped(tiles), fill_segments, Grouping(p), w);
  ctx.launch(overlapped(tiles), order_points, Grouping(p), w);
  const int rows_per_block = std::max(kTile / p.points.channels, 1);
  ctx.launch(overlapped(divide_up(p.rows(), rows_per_block)), write_rows<T>, p, w, rows_per_block,
             FastDivmod(p.points.channels));
}

template <class T>
void find_cells(const Cuda& ctx, const FindCell<T>& body) {
  ctx.for_each(int64_t{body.frames.size} * body.frames.capacity, body);
}

template void voxelize(const Cuda&, const Problem<float>&);
template void voxelize(const Cuda&, const Problem<half>&);
template void voxelize(const Cuda&, const Problem<bfloat16>&);
template void find_cells(const Cuda&, const FindCell<float>&);
template void find_cells(const Cuda&, const FindCell<half>&);
template void find_cells(const Cuda&, const FindCell<bfloat16>&);

}  // namespace opgraft::voxel
