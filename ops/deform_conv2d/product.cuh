// The convolution as a matrix product whose columns exist only in shared memory.
//
// A step is one tap of 128 bytes of channels. While a block multiplies the columns of one step, it
// loads the pixels of the next, and the offsets of the one after that.
#pragma once

#include "mma.cuh"
#include "prepare.cuh"

namespace opgraft::deform {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int kStepPacks = 8;

// A warp has 32 of a block's outputs, and its share of the sites.
template <int Outputs, int Sites, int Resident>
struct Tile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kSites = Sites;
  static constexpr int kResident = Resident;  // Blocks on a multiprocessor.
  static constexpr int kWarpSites = Sites / (kWarps / (Outputs / 32));
  static constexpr int kTurns = Sites / kWarp;  // For the block to touch each pack of a step.
};

struct Plan {
  Fragments fragments;
  int packs;        // Of a group's channels.
  int pixel_packs;  // Of all channels.
  int slots;        // The most offset groups that a step meets.
  Divisor offset_packs;
  Divisor taps;
  Divisor kernel_width;
  Divisor output_blocks;  // Of a group.
  Divisor groups;
};

template <class T, class Tile, bool kExact>
class Block {
 public:
  static constexpr int kSites = Tile::kSites;
  // Padded, so that a warp's stores meet in no bank.
  static constexpr int kResultPitch = kSites + kPack<T> * (sizeof(T) / 2);

  struct Shared {
    uint4 columns[2][kSites][kStepPacks];
  };

  static size_t shared_bytes(int slots) {
    const size_t working = sizeof(Shared) + size_t{2} * slots * kSites * sizeof(BilinearTaps);
    return std::max(working, size_t{Tile::kOutputs} * kResultPitch * sizeof(T));
  }

  __device__ Block(const Problem<T>& p, const Plan& plan, Site* sites)
      : p_(p), plan_(plan), sites_(sites), shared_(*dynamic_shared<Shared>()) {
    int index = blockIdx.x;
    first_output_ = plan.output_blocks.pop(index) * Tile::kOutputs;
    group_ = plan.groups.pop(index);
    first_site_ = index * kSites;
  }

  __device__ void run() {
    if (threadIdx.x < kSites) {
      const int last = p_.images * p_.sites() - 1;
      sites_[threadIdx.x] = p_.site_at(::min(first_site_ + int(threadIdx.x), last));
    }
    __syncthreads();
    const int steps = divide_up(plan_.packs, kStepPacks) * plan_.taps;
    load_shifts(step_at(0));
    write_taps(step_at(0));
    wait_for_earlier_kernel();
    __syncthreads();

    load_pixels(step_at(0));
    load_shifts(step_at(::min(1, steps - 1)));
    finish_loads(0, steps);
    for (int index = 1; index < steps; ++index) {
      load_pixels(step_at(index));
      load_shifts(step_at(::min(index + 1, steps - 1)));
      __syncwarp();  // Or the compiler saves registers by loading later.
      multiply((index - 1) % 2);
      finish_loads(index, steps);
    }
    multiply((steps - 1) % 2);
    __syncthreads();
    store_results();
  }

 private:
  // Wide tiles have registers for the offsets of a few groups only.
  static constexpr int kEarlyShifts = Tile::kOutputs == 64 ? Tile::kTurns : 1;

  struct Step {
    int buffer;
    int tap;
    int first_pack;  // Within the group.
    int first_offset_group;
  };

  __device__ Step step_at(int index) const {
    const int buffer = index % 2;
    const int tap = plan_.taps.pop(index);
    const int first_pack = index * kStepPacks;
    return {buffer, tap, first_pack, plan_.offset_packs.divide(group_ * plan_.packs + first_pack)};
  }

  __device__ void finish_loads(int index, int steps) {
    load_weights(step_at(index));
    write_columns(step_at(index));
    if (index + 1 < steps) write_taps(step_at(index + 1));
    __syncthreads();
  }

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int warp_output() { return warp() % (Tile::kOutputs / 32) * 32; }
  __device__ static int warp_site() { return warp() / (Tile::kOutputs / 32) * Tile::kWarpSites; }

  // [slot, site]
  __device__ BilinearTaps* taps(const Step& step) const {
    return reinterpret_cast<BilinearTaps*>(&shared_ + 1) + step.buffer * plan_.slots * kSites;
  }

  __device__ Shift shift_of(const Step& step, int entry) const {
    const int of = ::min(step.first_offset_group + entry / kSites, p_.offset_groups - 1);
    return p_.shift(sites_[entry % kSites], of, step.tap);
  }

  __device__ void load_shifts(const Step& step) {
#pragma unroll
    for (int turn = 0; turn < kEarlyShifts; ++turn) {
      const int entry = turn * kThreads + threadIdx.x;
      shifts_[turn] = entry < plan_.slots * kSites ? shift_of(step, entry) : Shift{};
    }
  }

  __device__ void write_taps(const Step& step) const {
    int row = step.tap;
    const int column = plan_.kernel_width.pop(row);
    const auto write = [&](int entry, const Shift& shift) {
      taps(step)[entry] = p_.sample(sites_[entry % kSites], row, column, shift);
    };
    int entry = threadIdx.x;
#pragma unroll
    for (int turn = 0; turn < kEarlyShifts; ++turn, entry += kThreads) {
      if (entry < plan_.slots * kSites) write(entry, shifts_[turn]);
    }
    if constexpr (kEarlyShifts < Tile::kTurns) {
#pragma unroll 1
      for (; entry < plan_.slots * kSites; entry += kThreads) write(entry, shift_of(step, entry));
    }
  }

  // Eight threads share a site, with a pack each.
  __device__ int pack(const Step& step) const { return step.first_pack + threadIdx.x % kStepPacks; }
  __device__ static int site(int turn) { return turn * kWarp + threadIdx.x / kStepPacks; }
  __device__ const BilinearTaps* own_taps(const Step& step) const {
    const int among_all = group_ * plan_.packs + ::min(pack(step), plan_.packs - 1);
    return taps(step) + (plan_.offset_packs.divide(among_all) - step.first_offset_group) * kSites;
  }

  __device__ void load_pixels(const Step& step) {
    const BilinearTaps* own = own_taps(step);
    const uint4* x = reinterpret_cast<const uint4*>(p_.x) + (group_ * plan_.packs + pack(step));
    const int lowest = pack(step) < plan_.packs ? 0 : INT32_MAX;
#pragma unroll
    for (int turn = 0; turn < Tile::kTurns; ++turn) {
      const auto at = *reinterpret_cast<const Pack<int, 4>*>(own[site(turn)].pixels);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint4* from = x + int64_t{at.items[i]} * plan_.pixel_packs;
        pixels_[turn][i] = at.items[i] >= lowest ? __ldca(from) : uint4{};
      }
    }
  }

  __device__ void write_columns(const Step& step) const {
    const BilinearTaps* own = own_taps(step);
#pragma unroll
    for (int turn = 0; turn < Tile::kTurns; ++turn) {
      const auto weights = *reinterpret_cast<const Pack<float, 4>*>(own[site(turn)].weights);
      auto sums = widen<T>(pixels_[turn][0]) * weights.items[0];
#pragma unroll
      for (int i = 1; i < 4; ++i) sums.add(weights.items[i], widen<T>(pixels_[turn][i]));
      // Packs are permuted by site, so that both these stores and the matrix loads spread over
      // banks.
      shared_.columns[step.buffer][site(turn)][(threadIdx.x ^ site(turn)) % kStepPacks] =
          narrow<T>(sums);
    }
  }

  __device__ void load_weights(const Step& step) {
    const Fragments& all = plan_.fragments;
    const int first_tile = step.first_pack / 2;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const int tile = (first_output_ + warp_output()) / kTileOutputs + m;
      const int row =
          (group_ * all.output_tiles + ::min(tile, all.output_tiles - 1)) * plan_.taps + step.tap;
      const uint4* from = all.data + ((row * all.channel_tiles + first_tile) * kWarp + lane());
#pragma unroll
      for (int k = 0; k < kStepPacks / 2; ++k) {
        weights_[m][k] =
            first_tile + k < all.channel_tiles ? load_weight(from + k * kWarp) : uint4{};
      }
    }
  }

  // Weights that only one warp reads would push pixels out of the L1 cache.
  __device__ static uint4 load_weight(const uint4* from) {
    return Tile::kWarpSites == kSites ? __ldcg(from) : __ldca(from);
  }

  __device__ void multiply(int buffer) {
#pragma unroll
    for (int k = 0; k < kStepPacks / 2; k += 2) {
#pragma unroll
      for (int n = 0; n < Tile::kWarpSites / 8; ++n) {
        const int row = warp_site() + 8 * n + lane() % 8;
        const uint4 b =
            load_matrices(&shared_.columns[buffer][row][(2 * k + lane() / 8) ^ (lane() % 8)]);
#pragma unroll
        for (int m = 0; m < 2; ++m)
          multiply_add<T, kExact>(sums_[m][n], weights_[m][k], {b.x, b.y});
#pragma unroll
        for (int m = 0; m < 2; ++m)
          multiply_add<T, kExact>(sums_[m][n], weights_[m][k + 1], {b.z, b.w});
      }
    }
  }

  // Through shared memory, so that a warp writes neighbours in either layout.
  __device__ void store_results() const {
    T* results = dynamic_shared<T>();
    const int first = group_ * p_.group_outputs() + first_output_;
    const int outputs = ::min(Tile::kOutputs, p_.group_outputs() - first_output_);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = warp_output() + 8 * i + lane() / 4;
      const float bias = p_.bias && output < outputs ? float(p_.bias[first + output]) : 0;
#pragma unroll
      for (int n = 0; n < Tile::kWarpSites / 8; ++n) {
        const float* pair = sums_[i / 2][n] + i % 2 * 2;
        T* to = results + output * kResultPitch + warp_site() + 8 * n + 2 * (lane() % 4);
        *reinterpret_cast<Pack<T, 2>*>(to) = {T(pair[0] + bias), T(pair[1] + bias)};
      }
    }
    __syncthreads();

    const int count = ::min(kSites, p_.images * p_.sites() - first_site_);
    if (p_.y_channels_last) {
      for (int site = warp(); site < count; site += kWarps) {
        T* to = &p_.y_at(sites_[site], first);
        for (int o = lane(); o < outputs; o += kWarp) to[o] = results[o * kResultPitch + site];
      }
      return;
    }
    for (int site = lane(); site < count; site += kWarp) {
      T* to = &p_.y_at(sites_[site], first);
      const int plane = p_.sites();
#pragma unroll 8
      for (int o = warp(); o < outputs; o += kWarps)
        to[int64_t{o} * plane] = results[o * kResultPitch + site];
    }
  }

  const Problem<T>& p_;
  const Plan& plan_;
  Site* sites_;
  Shared& shared_;
  int group_;
  int first_output_;
  int first_site_;
  Shift shifts_[kEarlyShifts];
  uint4 pixels_[Tile::kTurns][4];
  uint4 weights_[2][kStepPacks / 2];
  float sums_[2][Tile::kWarpSites / 8][4] = {};
};

// `p.x` is channels-last.
template <class T, class Tile, bool kExact>
__global__ void __launch_bounds__(kThreads, Tile::kResident)
    multiply_tiles(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  __shared__ Site sites[Tile::kSites];
  Block<T, Tile, kExact>(p, plan, sites).run();
#endif
}

}  // namespace opgraft::deform
