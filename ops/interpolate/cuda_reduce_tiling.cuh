// How the reduce kernel divides its work into tiles.
#pragma once

#include <numeric>

#include "cuda_column_sums.cuh"

namespace opgraft::resize {

inline constexpr int kMaxReduceColumns = CudaTuning::kMaxReduceColumns;
inline constexpr int kMaxScheduleBytes = CudaTuning::kMaxScheduleBytes;

// A tile reads the columns [planes, in_pixels, channels] and writes [planes, pixels, channels].
struct ReduceTiling {
  int planes, rows;
  FastDivmod pixels, in_pixels, channels;
  FastDivmod channel_tiles, across, down, slices;
  int pixel_unit;  // A tile's input starts at a multiple of this.
  int rows_per_round, max_steps;
};

// Chooses the most rows per round whose list of steps fits. Returns false if not even one does.
template <int kOpenRows>
bool plan_rounds(const Geometry& g, ReduceTiling& tile) {
  for (int rows = std::min(kReducedRows, g.height.out); rows > 0; --rows) {
    if (max_steps<kOpenRows>(g, rows) * sizeof(Step<kOpenRows>) > kMaxScheduleBytes) continue;
    tile.rows_per_round = rows;
    tile.max_steps = int(max_steps<kOpenRows>(g, rows));
    tile.slices = g.depth.out;
    return true;
  }
  return false;
}

// Chooses a tile's planes, pixels and channels. A thread reads `pack` adjacent elements. Returns
// false if a single window is too wide.
inline bool plan_columns(const Geometry& g, int pack, int usual_columns, ReduceTiling& tile) {
  const Axis& width = g.width;
  tile.pixel_unit = pack / std::gcd(pack, g.channels);
  const auto in_pixels = [&](int pixels) {
    const int span = input_span(width, pixels, width.max_taps) + tile.pixel_unit - 1;
    return std::min(round_up(span, tile.pixel_unit), width.in);
  };
  const int min_in_pixels =
      in_pixels(width.filter == Filter::box ? 1 : CudaTuning::kMinReducePixels);

  // If a pack can straddle two pixels, a tile must have all channels.
  constexpr int kMultiple = CudaTuning::kTileChannelMultiple;
  const int fitting_channels = std::clamp(kMaxReduceColumns / min_in_pixels, int{kMultiple},
                                          int{CudaTuning::kMaxTileChannels}) /
                               kMultiple * kMultiple;
  const bool splits_channels = tile.pixel_unit == 1 && g.channels > fitting_channels;
  const int channels = splits_channels
                           ? round_up(even_part_size(g.channels, fitting_channels), kMultiple)
                           : g.channels;
  if (int64_t{in_pixels(1)} * channels > kMaxReduceColumns) return false;
  tile.channels = channels;
  tile.channel_tiles = divide_up(g.channels, channels);

  // A small call gets narrower tiles, so that every SM has a few.
  const int64_t rounds = int64_t{divide_up(g.height.out, tile.rows_per_round)} * g.depth.out;
  const int64_t columns_per_tile =
      rounds * g.planes * g.in_row() / (CudaTuning::kReduceTilesPerSm * multiprocessors());
  const int64_t wanted =
      std::max(std::clamp<int64_t>(columns_per_tile, CudaTuning::kMinReduceColumns, usual_columns),
               int64_t{in_pixels(CudaTuning::kMinReducePixels)} * channels);
  const int max_in_pixels = int(std::min<int64_t>(wanted, kMaxReduceColumns)) / channels;

  // Start from an upper estimate, and shrink until the inputs fit.
  int pixels = std::min(width.out, int(max_in_pixels / std::max(width.step, 0.5)) + 1);
  while (in_pixels(pixels) > max_in_pixels) --pixels;
  tile.pixels = even_part_size(width.out, pixels);
  tile.across = divide_up(width.out, tile.pixels);
  tile.in_pixels = in_pixels(tile.pixels);
  tile.planes = even_part_size(g.planes, max_in_pixels / tile.in_pixels);
  return true;
}

// Chooses a tile's height. Taller tiles amortise their `warmup_rows`, but a partly empty last wave
// of blocks (wave quantisation) can waste more than that saves.
inline int rows_for_whole_waves(int height, int64_t strips, int warmup_rows, int resident) {
  // The unit is the time of the vertical pass over one output row.
  const auto cost = [&](int rows) {
    const int64_t waves = (strips * divide_up(height, rows) + resident - 1) / resident;
    return waves *
           (rows + warmup_rows + CudaTuning::kHorizontalPassCost * divide_up(rows, kReducedRows));
  };
  int best = 1;
  for (int rows = 2; rows <= std::min(height, int{CudaTuning::kMaxReduceRows}); ++rows) {
    if (cost(rows) < cost(best)) best = rows;
  }
  return best;
}

}  // namespace opgraft::resize
