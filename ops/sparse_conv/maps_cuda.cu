// Builds neighbour maps on CUDA. The host knows only capacities, so each kernel has a grid that
// fills the GPU once, reads the count, and strides over that much work.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "grid_stride.cuh"
#include "maps.h"

namespace opgraft::sparse {
namespace {

__device__ void clear(const SiteTable& table) {
  for_each_index(table.slots(), [&](int slot) { table.clear(slot); });
}

__global__ void clear_inputs_table(Lookup p) {
  follow_previous_kernel();
  clear(p.table());
}

__global__ void insert_inputs(Lookup p) {
  follow_previous_kernel();
  const SiteTable table = p.table();
  for_each_index(p.input_count.rows(), [&](int row) { p.insert(table, row); });
}

// A block's y and z are the taps along the first two axes, unless there are too many of those.
__global__ void find_neighbours(Lookup p) {
  follow_previous_kernel();
  const SiteTable table = p.table();
  const int rows = p.output_count.rows();
  const Window* windows = p.geometry.windows;
  for (int z = int(blockIdx.z); z < windows[0].taps; z += int(gridDim.z)) {
    for (int y = int(blockIdx.y); y < windows[1].taps; y += int(gridDim.y)) {
      for_each_index(rows, [&](int row) { p.find_line(table, row, z, y); });
      if (!p.fills_padding) continue;
      for (int x = 0; x < windows[2].taps; ++x) {
        const int tap = (z * windows[1].taps + y) * windows[2].taps + x;
        for_each_index(p.neighbours.capacity - rows,
                       [&](int index) { p.neighbours(tap, rows + index) = kNone; });
      }
    }
  }
}

// What claim_outputs finds out about a candidate. `slot` is kNone if it has no target.
struct alignas(8) Claim {
  int slot;
  int tap;
};

struct Numbering {
  FastDivmod fan_out;
  Claim* claims;
  // The outputs that each block of number_outputs has, or kNone until that block has counted them.
  volatile int* totals;
};

__global__ void clear_outputs_table(Expansion p, Numbering numbering) {
  follow_previous_kernel();
  clear(p.table());
  for_each_index(kMaxNumberingBlocks, [&](int block) { numbering.totals[block] = kNone; });
}

__global__ void claim_outputs(Expansion p, Numbering numbering) {
  follow_previous_kernel();
  const SiteTable table = p.table();
  for_each_index(p.candidates(), [&](int candidate) {
    int row = candidate;
    const int index = numbering.fan_out.divmod(row);
    Target target{};
    const int slot = p.claim(table, row, index, target);
    numbering.claims[candidate] = {slot, target.tap};
  });
}

constexpr int kNumberingThreads = MapTuning::kNumberingThreads;

// Returns the outputs of all earlier blocks. It waits for them as CUB's single-pass scan does,
// which is safe because blocks start in order.
__device__ int outputs_before(const Numbering& numbering, int own_total) {
  using Reduce = cub::BlockReduce<int, kNumberingThreads>;
  __shared__ Reduce::TempStorage storage;
  __shared__ int result;
  if (threadIdx.x == 0) numbering.totals[blockIdx.x] = own_total;
  int sum = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x; block += kNumberingThreads) {
    int total = kNone;
    while (total == kNone) total = numbering.totals[block];
    sum += total;
  }
  sum = Reduce(storage).Sum(sum);
  if (threadIdx.x == 0) result = sum;
  __syncthreads();
  return result;
}

// Gives each output a row, by a prefix sum over the candidates that came first to their cells. Each
// thread takes a range of consecutive candidates.
__global__ void __launch_bounds__(kNumberingThreads)
    number_outputs(Expansion p, Numbering numbering) {
  follow_previous_kernel();
  const SiteTable table = p.table();
  const int share = divide_up(p.candidates(), int(gridDim.x) * kNumberingThreads);
  const int begin = int(blockIdx.x * kNumberingThreads + threadIdx.x) * share;
  const int end = ::min(begin + share, p.candidates());
  // Returns a bit for each of the next few candidates. Their loads are in flight together.
  constexpr int kBatch = MapTuning::kCandidatesInFlight;
  const auto firsts_from = [&](int candidate) {
    int slots[kBatch];
    int rows[kBatch];
    unsigned bits = 0;
    for (int i = 0; i < kBatch; ++i) {
      slots[i] = candidate + i < end ? numbering.claims[candidate + i].slot : kNone;
    }
    for (int i = 0; i < kBatch; ++i) rows[i] = slots[i] == kNone ? kNone : table.row_at(slots[i]);
    for (int i = 0; i < kBatch; ++i) {
      bits |= unsigned(rows[i] == numbering.fan_out.divide(candidate + i)) << i;
    }
    return bits;
  };
  const unsigned first_batch = firsts_from(begin);
  int own = __popc(first_batch);
  for (int batch = begin + kBatch; batch < end; batch += kBatch) own += __popc(firsts_from(batch));

  using Scan = cub::BlockScan<int, kNumberingThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  int output = 0;
  int total = 0;
  Scan(storage).ExclusiveSum(own, output, total);
  const int first = outputs_before(numbering, total);
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) p.write_count(first + total);
  if (first + total > p.neighbours.capacity) return;

  output += first;
  for (int batch = begin; batch < end; batch += kBatch) {
    const unsigned bits = batch == begin ? first_batch : firsts_from(batch);
    for (int i = 0; i < kBatch; ++i) {
      if (bits >> i & 1) p.slot_rows[numbering.claims[batch + i].slot] = output++;
    }
  }
  for (int tap = int(threadIdx.x) / kWarp; tap < p.geometry.taps();
       tap += kNumberingThreads / kWarp) {
    for (int row = int(threadIdx.x) % kWarp; row < total; row += kWarp) {
      p.neighbours(tap, first + row) = kNone;
    }
  }
}

// Also writes the outputs' indices.
__global__ void link_neighbours(Expansion p, Numbering numbering) {
  follow_previous_kernel();
  const SiteTable table = p.table();
  const int rows = ::max(*p.output_count, 0);
  for_each_index(rows == 0 ? 0 : p.candidates(), [&](int candidate) {
    const Claim claim = numbering.claims[candidate];
    if (claim.slot == kNone) return;
    int row = candidate;
    const int index = numbering.fan_out.divmod(row);
    const int output = p.slot_rows[claim.slot];
    const bool is_first = table.row_at(claim.slot) == row;
    // Of several rows at one site, the first counts. As an unsigned number, kNone is the greatest.
    atomicMin(reinterpret_cast<unsigned*>(&p.neighbours(claim.tap, output)), unsigned(row));
    if (is_first) p.outputs.set(output, p.geometry.target(p.inputs[row], index).site);
  });
  if (!p.fills_padding) return;
  for_each_index(p.neighbours.capacity - rows, [&](int index) { p.fill_padding(rows + index); });
}

}  // namespace

void build(const Cuda& ctx, const Lookup& p) {
  if (p.neighbours.capacity == 0) return;
  ctx.launch(grid_for(Lookup::slots_for(p.input_count.capacity)), clear_inputs_table, p);
  ctx.launch(grid_for(p.input_count.capacity), insert_inputs, p);
  const Window* windows = p.geometry.windows;
  ctx.launch(grid_for(p.neighbours.capacity, std::min(windows[1].taps, kWarp),
                      std::min(windows[0].taps, kWarp)),
             find_neighbours, p);
}

void build(const Cuda& ctx, const Expansion& p) {
  const int candidates = p.input_count.capacity * p.geometry.fan_out();
  const Numbering numbering{p.geometry.fan_out(), ctx.scratch<Claim>(candidates),
                            ctx.scratch<int>(kMaxNumberingBlocks)};
  ctx.launch(grid_for(Expansion::slots_for(p.max_outputs)), clear_outputs_table, p, numbering);
  ctx.launch(grid_for(candidates), claim_outputs, p, numbering);
  const int blocks = std::min({candidates / kNumberingThreads + 1, kMaxNumberingBlocks,
                               multiprocessors() * MapTuning::kNumberingBlocksPerSm});
  ctx.launch({blocks, kNumberingThreads, 0, kProgrammaticDependentLaunch}, number_outputs, p,
             numbering);
  ctx.launch(grid_for(candidates), link_neighbours, p, numbering);
}

}  // namespace opgraft::sparse
