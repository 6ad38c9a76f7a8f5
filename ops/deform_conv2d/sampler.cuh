// A warp that samples. Eight lanes share a site, with a pack of channels each. As soon as it has
// blended a site's pixels, it loads those of the next step into the same registers.
#pragma once

#include "tile.cuh"

namespace opgraft::deform {

template <class T, class Tile>
class Sampler {
 public:
  static constexpr int kSites = Tile::kSampledSites;

  // `taps` is for this warp alone, with two steps of `plan.slots * kSites`.
  __device__ Sampler(const Problem<T>& p, const Plan& plan, int group, const Site* sites,
                     BilinearTaps* taps)
      : p_(p),
        plan_(plan),
        first_pack_(group * plan.packs),
        sites_(sites),
        own_site_(sites[lane() % kSites]),
        taps_(taps) {}

  __device__ void run(typename Tile::Columns& columns, int first_site) {
    for (int index = 0; index < 2; ++index) {
      load_shifts(index);
      write_taps(index);
    }
    pdl_wait();
    Source source = source_of(0);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      load_pixels(source, turn, pixels_of(source.taps, turn));

    for (int index = 0; index < plan_.steps; ++index) {
      const BilinearTaps* taps = source.taps;
      // Shared memory is slow to answer while the others multiply, so it is asked a turn ahead.
      auto weights = weights_of(taps, 0);
      source = source_of(index + 1);
      auto at = pixels_of(source.taps, 0);
      load_shifts(index + 2);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const auto own_weights = weights;
        const auto own_at = at;
        if (turn + 1 < kTurns) {
          weights = weights_of(taps, turn + 1);
          at = pixels_of(source.taps, turn + 1);
        }
        __syncwarp();  // Or the compiler would move the loads to where they are used.
        const int site = first_site + turn * kSitesPerTurn + lane() / kStepPacks;
        columns[index % 2][site][(lane() ^ site) % kStepPacks] = blend(own_weights, turn);
        load_pixels(source, turn, own_at);
      }
      __syncwarp();
      if constexpr (Tile::kByWarpgroups) warpgroup::publish();
      meet();
      write_taps(index + 2);
    }
  }

 private:
  static constexpr int kSitesPerTurn = kWarp / kStepPacks;
  static constexpr int kTurns = kSites / kSitesPerTurn;

  // With many sites or few registers, there is room for the offsets of only a few groups.
  static constexpr int kEarlyTurns = kSites > 16 || Tile::kByWarpgroups ? 1 : kTurns;

  // Where this lane finds its pack of a step.
  struct Source {
    const BilinearTaps* taps;
    const char* x;
    int lowest_pixel;  // Above all if there is no such pack.
  };

  __device__ int entries() const { return plan_.slots * kSites; }
  __device__ BilinearTaps* taps_of(int index) const { return taps_ + index % 2 * entries(); }
  __device__ int offset_group(int pack) const {
    return plan_.offset_packs.divide(first_pack_ + pack);
  }

  __device__ Source source_of(int index) const {
    const Step step(plan_, index);
    const int wanted = step.first_pack + lane() % kStepPacks;
    const int pack = wanted < plan_.packs ? wanted : step.first_pack;
    const int slot = plan_.slots == 1 ? 0 : offset_group(pack) - offset_group(step.first_pack);
    return {taps_of(index) + slot * kSites + lane() / kStepPacks,
            reinterpret_cast<const char*>(p_.x + (first_pack_ + pack) * kPack<T>),
            wanted < plan_.packs ? 0 : INT32_MAX};
  }

  __device__ Site site_of(int entry) const { return sites_[entry % kSites]; }

  __device__ Shift shift_of(const Step& step, const Site& site, int entry) const {
    const int of = ::min(offset_group(step.first_pack) + entry / kSites, p_.offset_groups - 1);
    return p_.shift(site, of, step.tap);
  }

  __device__ void load_shifts(int index) {
#pragma unroll
    for (int turn = 0; turn < kEarlyTurns; ++turn) {
      const int entry = turn * kWarp + lane();
      if (turn > 0 && turn * kWarp >= entries()) break;
      shifts_[turn] = shift_of({plan_, index}, turn == 0 ? own_site_ : site_of(entry), entry);
    }
  }

  __device__ void write_taps(int index) const {
    const Step step(plan_, index);
    int row = step.tap;
    const int column = plan_.kernel_width.divmod(row);
    int entry = lane();
#pragma unroll
    for (int turn = 0; turn < kEarlyTurns; ++turn, entry += kWarp) {
      if (entry >= entries()) continue;
      const Site site = turn == 0 ? own_site_ : site_of(entry);
      taps_of(index)[entry] = p_.sample(site, row, column, shifts_[turn]);
    }
#pragma unroll 1
    for (; kEarlyTurns < kTurns && entry < entries(); entry += kWarp) {
      const Site site = site_of(entry);
      taps_of(index)[entry] = p_.sample(site, row, column, shift_of(step, site, entry));
    }
    __syncwarp();
  }

  __device__ static Pack<int, 4> pixels_of(const BilinearTaps* taps, int turn) {
    return *reinterpret_cast<const Pack<int, 4>*>(taps[turn * kSitesPerTurn].pixels);
  }
  __device__ static Pack<float, 4> weights_of(const BilinearTaps* taps, int turn) {
    return *reinterpret_cast<const Pack<float, 4>*>(taps[turn * kSitesPerTurn].weights);
  }

  __device__ void load_pixels(const Source& source, int turn, Pack<int, 4> at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* from =
          reinterpret_cast<const uint4*>(advance_bytes(source.x, at.items[i], plan_.pixel_bytes));
      pixels_[turn][i] = at.items[i] >= source.lowest_pixel ? __ldca(from) : uint4{};
    }
  }

  __device__ uint4 blend(Pack<float, 4> weights, int turn) const {
    auto sums = widen<T>(pixels_[turn][0]) * weights.items[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) sums.add(weights.items[i], widen<T>(pixels_[turn][i]));
    return narrow<T>(sums);
  }

  const Problem<T>& p_;
  const Plan& plan_;
  int first_pack_;  // Of the group.
  const Site* sites_;
  Site own_site_;
  BilinearTaps* taps_;
  Shift shifts_[kEarlyTurns] = {};
  uint4 pixels_[kTurns][4];
};

}  // namespace opgraft::deform
