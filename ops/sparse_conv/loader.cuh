// The implicit GEMM's copies from global to shared memory, with cp.async.
#pragma once

#include <opgraft/copy_async.cuh>

#include "tile.cuh"

namespace opgraft::sparse {

// Fills one stage after another. A thread copies the same pack of several lines, and reads their
// neighbours one step before it needs them. It has no branches: lines past the region's last row
// or the last channel repeat that one, or for wgmma the former stay unwritten. Their sums are
// dropped.
template <class T, class Tile, int kFragments>
class Loader {
 public:
  __device__ Loader(const Convolution<T>& p, FastDivmod row_packs, const Region& region)
      : p_(p), row_packs_(row_packs), region_rows_(region.rows) {
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = pinned(region.first_row + ::min(line_of(pass), region.rows - 1));
    }
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      const int channel = ::min(region.first_column + line_of(pass), p.out_channels - 1);
      filters_[pass] = pinned(channel * p.taps * row_packs);
    }
    next_ = read_step(Tile::depth_block() * kStepPacks + int(threadIdx.x % kStepPacks));
  }

  // Moves on to the next step, and reads the neighbours of the one after it. Loads return in order,
  // so these must not get behind the step's copies. A barrier in between keeps the compiler from
  // putting them there.
  __device__ void look_ahead() {
    step_ = next_;
    next_ = read_step(step_.position + Tile::kDepthBlocks * kStepPacks);
  }

  __device__ void start_copies(unsigned stage) const {
    constexpr int kPassBytes = Tile::kPassRows * kLineBytes;
    const unsigned to = stage + offset_;
    const unsigned limit = step_.has_tap ? p_.input_rows : 0;
    const uint4* features =
        advance(reinterpret_cast<const uint4*>(p_.features), step_.channel_pack);
    for (int pass = 0; pass < kPasses; ++pass) {
      if (Tile::kUsesWgmma && line_of(pass) >= region_rows_) continue;
      copy_async<Tile::kKeepsFeaturesInL1>(
          to + pass * kPassBytes,
          advance_bytes(features, step_.sources[pass], row_packs_ * kPackBytes),
          unsigned(step_.sources[pass]) < limit);
    }
    const uint4* weights = advance(reinterpret_cast<const uint4*>(p_.weight), step_.position);
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      const bool is_partial = (pass + 1) * Tile::kPassRows > Tile::kWeightRows;
      if (is_partial && line_of(pass) >= Tile::kWeightRows) continue;
      copy_async(to + Tile::kRows * kLineBytes + pass * kPassBytes,
                 advance(weights, filters_[pass]), step_.has_tap);
    }
    commit_copies();
  }

 private:
  static constexpr int kPasses = divide_up(kFragments * Tile::kRowUnit, Tile::kPassRows);
  static constexpr int kWeightPasses = divide_up(Tile::kColumns, Tile::kPassRows);
  static_assert(Tile::kPassRows % 8 == 0, "all passes must have the same swizzle");

  __device__ static int line_of(int pass) {
    return pass * Tile::kPassRows + int(threadIdx.x / kStepPacks);
  }

  // What this thread copies in one step.
  struct Step {
    int position;  // In packs, along the depth.
    int channel_pack;
    bool has_tap;
    int sources[kPasses];
  };

  __device__ Step read_step(int position) const {
    int tap = position;
    const int channel_pack = row_packs_.divmod(tap);
    Step step{position, channel_pack, tap < p_.taps, {}};
    const int32_t* from = advance_bytes(p_.neighbours.data, ::min(tap, p_.taps - 1),
                                        p_.neighbours.capacity * int{sizeof(int32_t)});
    for (int pass = 0; pass < kPasses; ++pass) step.sources[pass] = *advance(from, rows_[pass]);
    return step;
  }

  const Convolution<T>& p_;
  const FastDivmod row_packs_;
  const int region_rows_;
  const unsigned offset_ = pinned(swizzled(line_of(0), int(threadIdx.x % kStepPacks)));
  int rows_[kPasses];
  int filters_[kWeightPasses];  // In packs, from the start of the weights.
  Step step_{};
  Step next_;
};

}  // namespace opgraft::sparse
