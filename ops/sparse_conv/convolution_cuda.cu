// Chooses and launches the CUDA kernels of sparse_conv.
#include "implicit_gemm.cuh"
#include "resident_weights.cuh"

namespace opgraft::sparse {
namespace {

// For GPUs before sm_80, and for features or weights that are not aligned to 16 bytes.
template <class T>
__global__ void convolve_by_element(Convolution<T> p) {
  follow_previous_kernel();
  for_each_index(int64_t{p.count.rows()} * p.out_channels, [&](int64_t index) {
    const auto row = int(index / p.out_channels);
    const auto channel = int(index % p.out_channels);
    p.finish(row, channel, p.sum(row, channel));
  });
  write_padding(p);
}

// Copies the rows of features and then those of the weights, padded with zeros to whole packs.
template <class T>
__global__ void pad_channels(Convolution<T> p, int row_packs, Pack<T, kPack<T>>* padded) {
  follow_previous_kernel();
  for_each_index(p.input_rows + p.out_channels * p.taps, [&](int row) {
    const T* from = row < p.input_rows ? p.features + int64_t{row} * p.in_channels
                                       : p.weight + (row - p.input_rows) * p.in_channels;
    for (int pack = 0; pack < row_packs; ++pack) {
      Pack<T, kPack<T>> values;
      for (int i = 0; i < kPack<T>; ++i) {
        const int channel = pack * kPack<T> + i;
        values.items[i] = channel < p.in_channels ? from[channel] : T(0);
      }
      padded[int64_t{row} * row_packs + pack] = values;
    }
  });
}

template <class T>
Convolution<T> with_padded_channels(const Cuda& ctx, Convolution<T> p) {
  const int row_packs = divide_up(p.in_channels, kPack<T>);
  const int rows = p.input_rows + p.out_channels * p.taps;
  auto* padded = ctx.scratch<Pack<T, kPack<T>>>(int64_t{rows} * row_packs);
  ctx.launch(grid_for(rows), pad_channels<T>, p, row_packs, padded);
  p.in_channels = row_packs * kPack<T>;
  p.features = padded->items;
  p.weight = padded[int64_t{p.input_rows} * row_packs].items;
  return p;
}

template <class T>
bool has_whole_packs(const Convolution<T>& p) {
  return is_pack_aligned(p.y, p.out_channels) && misalignment(p.bias) == 0 &&
         misalignment(p.residual) == 0;
}

// Returns false if the weights are too large for shared memory.
template <class Shape, class T>
bool try_resident_weights(const Cuda& ctx, const Convolution<T>& p) {
  using Kernel = ResidentWeights<T, Shape>;
  if (p.out_channels > Shape::kColumns) return false;
  const int row_packs = p.in_channels / kPack<T>;
  const int64_t bytes =
      int64_t{Kernel::slices_for(p.taps * row_packs)} * Kernel::kSlicePacks * kPackBytes;
  if (bytes > std::min(CudaTuning::kMaxResidentBytes,
                       device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)))
    return false;
  const int blocks = std::min(divide_up(p.count.capacity, Kernel::kWarpRows), multiprocessors());
  ctx.launch({blocks, Kernel::kThreads, size_t(bytes), kProgrammaticDependentLaunch},
             convolve_with_resident_weights<T, Shape>, p, FastDivmod(row_packs),
             has_whole_packs(p));
  return true;
}

// Returns false if a block needs more shared memory than this GPU has, or a wgmma that it lacks.
template <class Shape, class T>
bool try_tile(const Cuda& ctx, const Convolution<T>& p) {
  using Chosen = Tile<Shape>;
  constexpr int kBytes = Chosen::kSharedBytes;
  const auto kernel = implicit_gemm<T, Chosen>;
  if (Chosen::kUsesWgmma && !warpgroup::is_compiled_in(kernel)) return false;
  if (kBytes > device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) return false;
  const int fitting = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) /
                      (kBytes + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock));
  const int64_t regions = int64_t{divide_up(p.count.capacity, Chosen::kRegionUnit)} *
                          divide_up(p.out_channels, Chosen::kColumns);
  const int resident = multiprocessors() * std::min(fitting, Chosen::kBlocksPerSm);
  const int64_t clusters = std::min<int64_t>(regions, std::max(resident / Chosen::kDepthBlocks, 1));
  ctx.launch({clusters * Chosen::kDepthBlocks, Chosen::kThreads, kBytes,
              kProgrammaticDependentLaunch, Chosen::kDepthBlocks},
             kernel, p, FastDivmod(p.in_channels / kPack<T>), has_whole_packs(p));
  return true;
}

template <class T>
bool try_wgmma(const Cuda& ctx, const Convolution<T>& p) {
  if constexpr (sizeof(T) == 2) {
    if (p.out_channels > 64) return try_tile<CudaTuning::Wgmma128Channels>(ctx, p);
    if (p.out_channels > 32) return try_tile<CudaTuning::Wgmma64Channels>(ctx, p);
  }
  return false;
}

// Takes the narrowest tile that covers the output channels, or else the widest that fits the GPU.
template <class T>
bool try_tensor_cores(const Cuda& ctx, Convolution<T> p) {
  if (compiled_for(convolve_by_element<T>) < 80) return false;
  if (p.in_channels % kPack<T> != 0) p = with_padded_channels(ctx, p);
  if (misalignment(p.features) != 0 || misalignment(p.weight) != 0) return false;
  return try_resident_weights<CudaTuning::Resident16Channels>(ctx, p) ||
         try_resident_weights<CudaTuning::Resident32Channels>(ctx, p) || try_wgmma(ctx, p) ||
         (p.out_channels > 64 && try_tile<CudaTuning::For128Channels>(ctx, p)) ||
         (p.out_channels > 32 && try_tile<CudaTuning::For64Channels>(ctx, p)) ||
         try_tile<CudaTuning::For32Channels>(ctx, p);
}

}  // namespace

template <class T>
void convolve(const Cuda& ctx, const Convolution<T>& p) {
  if (try_tensor_cores(ctx, p)) return;
  ctx.launch(grid_for(int64_t{p.count.capacity} * p.out_channels), convolve_by_element<T>, p);
}

template void convolve(const Cuda&, const Convolution<float>&);
template void convolve(const Cuda&, const Convolution<half>&);
template void convolve(const Cuda&, const Convolution<bfloat16>&);

}  // namespace opgraft::sparse
