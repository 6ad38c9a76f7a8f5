// A producer warp, which samples x into the im2col columns in shared memory. Eight lanes share an
// output pixel, with one pack of channels each, so a pass of the warp covers four output pixels.
//
// The loop is software-pipelined. As soon as a pass has blended its four input pixels, it loads
// those of the next step into the same registers. Offsets are loaded two steps ahead.
#pragma once

#include "tile.cuh"

namespace opgraft::deform {

template <class T, class Tile>
class Sampler {
 public:
  static constexpr int kPixels = Tile::kPixelsPerSampler;

  // `taps` is this warp's own double buffer, with `plan.step_groups * kPixels` entries per step.
  __device__ Sampler(const Problem<T>& p, const Plan& plan, int group,
                     const OutputPixel* out_pixels, BilinearTaps* taps)
      : p_(p),
        plan_(plan),
        first_pack_(group * plan.packs),
        out_pixels_(out_pixels),
        own_out_pixel_(out_pixels[lane() % kPixels]),
        taps_(taps) {}

  __device__ void run(typename Tile::Columns& columns, int first_pixel) {
    const int first = plan_.first_step();
    for (int ahead = 0; ahead < 2; ++ahead) {
      load_offsets(first + ahead);
      write_taps(first + ahead);
    }
    pdl_wait();
    Source source = source_of(first);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      load_inputs(source, pass, pixels_of(source.taps, pass));

    for (int index = first; index < plan_.end_step(); ++index) {
      const BilinearTaps* taps = source.taps;
      // Shared memory has a long latency while the other warps multiply, so it is read one pass
      // ahead.
      auto weights = weights_of(taps, 0);
      source = source_of(index + 1);
      auto at = pixels_of(source.taps, 0);
      load_offsets(index + 2);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto own_weights = weights;
        const auto own_at = at;
        if (pass + 1 < kPasses) {
          weights = weights_of(taps, pass + 1);
          at = pixels_of(source.taps, pass + 1);
        }
        __syncwarp();  // Keeps the compiler from moving the loads down to their uses.
        const int out_pixel = first_pixel + pass * kPixelsPerPass + lane() / kStepPacks;
        store(columns[index & 1], out_pixel, blend(own_weights, pass));
        load_inputs(source, pass, own_at);
      }
      __syncwarp();
      if constexpr (Tile::kUsesWgmma) warpgroup::fence_async_proxy();
      block_barrier();
      write_taps(index + 2);
    }
  }

 private:
  static constexpr int kPixelsPerPass = kWarp / kStepPacks;
  static constexpr int kPasses = kPixels / kPixelsPerPass;

  // The passes whose offsets are prefetched into registers. With many output pixels or few
  // registers, there is room for only one.
  static constexpr int kPrefetchedPasses =
      kPixels > CudaTuning::kMaxPixelsToPrefetchAllOffsets || Tile::kUsesWgmma ? 1 : kPasses;

  // Where this lane reads its pack of channels in a step.
  struct Source {
    const BilinearTaps* taps;
    const char* x;
    // Pixel indices below this give zeros. It is INT32_MAX if the pack is past the last channel.
    int lowest_pixel;
  };

  __device__ int entries() const { return plan_.step_groups * kPixels; }
  __device__ BilinearTaps* taps_of(int index) const { return taps_ + (index & 1) * entries(); }
  __device__ int offset_group(int pack) const {
    return plan_.offset_packs.divide(first_pack_ + pack);
  }

  __device__ Source source_of(int index) const {
    const Step step(plan_, index);
    const int wanted = step.first_pack + lane() % kStepPacks;
    const int pack = wanted < plan_.packs ? wanted : step.first_pack;
    const int group_in_step =
        plan_.step_groups == 1 ? 0 : offset_group(pack) - offset_group(step.first_pack);
    return {taps_of(index) + group_in_step * kPixels + lane() / kStepPacks,
            reinterpret_cast<const char*>(p_.x + (first_pack_ + pack) * kPack<T>),
            wanted < plan_.packs ? 0 : INT32_MAX};
  }

  __device__ OutputPixel out_pixel_of(int entry) const { return out_pixels_[entry % kPixels]; }

  __device__ int group_of(const Step& step, int entry) const {
    return ::min(offset_group(step.first_pack) + entry / kPixels, p_.offset_groups - 1);
  }

  __device__ RawOffsets offsets_of(const Step& step, const OutputPixel& out_pixel,
                                   int entry) const {
    return p_.raw_offsets(out_pixel, group_of(step, entry), step.tap);
  }

  __device__ void load_offsets(int index) {
#pragma unroll
    for (int pass = 0; pass < kPrefetchedPasses; ++pass) {
      const int entry = pass * kWarp + lane();
      if (pass > 0 && pass * kWarp >= entries()) break;
      offsets_[pass] =
          offsets_of({plan_, index}, pass == 0 ? own_out_pixel_ : out_pixel_of(entry), entry);
    }
  }

  __device__ void write_taps(int index) const {
    const Step step(plan_, index);
    int row = step.tap;
    const int column = plan_.kernel_width.divmod(row);
    int entry = lane();
#pragma unroll
    for (int pass = 0; pass < kPrefetchedPasses; ++pass, entry += kWarp) {
      if (entry >= entries()) continue;
      const OutputPixel out_pixel = pass == 0 ? own_out_pixel_ : out_pixel_of(entry);
      taps_of(index)[entry] = p_.template sample<Tile::kIsGuided>(out_pixel, group_of(step, entry),
                                                                  row, column, offsets_[pass]);
    }
#pragma unroll 1
    for (; kPrefetchedPasses < kPasses && entry < entries(); entry += kWarp) {
      const OutputPixel out_pixel = out_pixel_of(entry);
      taps_of(index)[entry] = p_.template sample<Tile::kIsGuided>(
          out_pixel, group_of(step, entry), row, column, offsets_of(step, out_pixel, entry));
    }
    __syncwarp();
  }

  __device__ static Pack<int, 4> pixels_of(const BilinearTaps* taps, int pass) {
    return *reinterpret_cast<const Pack<int, 4>*>(taps[pass * kPixelsPerPass].pixels);
  }
  __device__ static Pack<float, 4> weights_of(const BilinearTaps* taps, int pass) {
    return *reinterpret_cast<const Pack<float, 4>*>(taps[pass * kPixelsPerPass].weights);
  }

  __device__ void load_inputs(const Source& source, int pass, Pack<int, 4> at) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* from =
          reinterpret_cast<const uint4*>(advance_bytes(source.x, at.items[i], plan_.pixel_bytes));
      inputs_[pass][i] = at.items[i] >= source.lowest_pixel ? __ldca(from) : uint4{};
    }
  }

  __device__ uint4 blend(Pack<float, 4> weights, int pass) const {
    auto sums = widen<T>(inputs_[pass][0]) * weights.items[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) sums.add(weights.items[i], widen<T>(inputs_[pass][i]));
    return narrow<T>(sums);
  }

  __device__ static void store(uint4 (*columns)[kStepPacks], int out_pixel, uint4 pack) {
    const int swizzled = (lane() ^ out_pixel) % kStepPacks;
    if constexpr (Tile::kHasResiduals) {
      const Tf32Pack split(pack);
      columns[out_pixel][swizzled] = split.heads;
      columns[Tile::kPixels + out_pixel][swizzled] = split.residuals;
    } else {
      columns[out_pixel][swizzled] = pack;
    }
  }

  const Problem<T>& p_;
  const Plan& plan_;
  int first_pack_;  // The group's first pack of channels.
  const OutputPixel* out_pixels_;
  OutputPixel own_out_pixel_;
  BilinearTaps* taps_;
  RawOffsets offsets_[kPrefetchedPasses] = {};
  uint4 inputs_[kPasses][4];
};

}  // namespace opgraft::deform
