// How the reduce kernel cuts up its work.
#pragma once

#include <numeric>

#include "cuda_column_sums.cuh"

namespace opgraft::resize {

// Together, these stay within the 48 KB of shared memory that every GPU gives a block.
inline constexpr int kMostReduceColumns = 1024;
inline constexpr int kMostScheduleBytes = 12 * 1024;

// A tile reads the columns [planes, in_pixels, channels] and writes [planes, pixels, channels].
struct ReduceTiling {
  int planes, rows;
  FastDivmod pixels, in_pixels, channels;
  FastDivmod channel_tiles, across, down, slices;
  int pixel_unit;  // A tile's input starts at a multiple of this.
  int rows_per_round, most_steps;
};

template <int kOpen>
bool plan_rounds(const Geometry& g, ReduceTiling& tile) {
  for (int rows = std::min(kReducedRows, g.height.out); rows > 0; --rows) {
    if (most_steps<kOpen>(g, rows) * sizeof(Step<kOpen>) > kMostScheduleBytes) continue;
    tile.rows_per_round = rows;
    tile.most_steps = int(most_steps<kOpen>(g, rows));
    tile.slices = g.depth.out;
    return true;
  }
  return false;
}

// A thread reads `pack` adjacent elements.
inline bool plan_columns(const Geometry& g, int pack, int usual_columns, ReduceTiling& tile) {
  const Axis& width = g.width;
  tile.pixel_unit = pack / std::gcd(pack, g.channels);
  const auto in_pixels = [&](int pixels) {
    const int span = input_span(width, pixels, width.max_taps) + tile.pixel_unit - 1;
    return std::min(round_up(span, tile.pixel_unit), width.in);
  };
  // Fewer outputs than this, and a tile would be mostly margin.
  const int few_pixels = in_pixels(width.filter == Filter::box ? 1 : 4);

  // Where packs run across pixels, a tile needs all channels.
  const int fitting_channels = std::clamp(kMostReduceColumns / few_pixels, 8, 64) / 8 * 8;
  const bool splits_channels = tile.pixel_unit == 1 && g.channels > fitting_channels;
  const int channels =
      splits_channels ? round_up(even_part(g.channels, fitting_channels), 8) : g.channels;
  if (int64_t{in_pixels(1)} * channels > kMostReduceColumns) return false;
  tile.channels = channels;
  tile.channel_tiles = divide_up(g.channels, channels);

  // A small job gets narrower tiles, so that every multiprocessor has a few.
  const int64_t rounds = int64_t{divide_up(g.height.out, tile.rows_per_round)} * g.depth.out;
  const int64_t share = rounds * g.planes * g.in_row() / (3 * multiprocessors());
  const int64_t wanted =
      std::max(std::clamp<int64_t>(share, 256, usual_columns), int64_t{in_pixels(4)} * channels);
  const int most_in_pixels = int(std::min<int64_t>(wanted, kMostReduceColumns)) / channels;

  int pixels = std::min(width.out, int(most_in_pixels / std::max(width.step, 0.5)) + 1);
  while (in_pixels(pixels) > most_in_pixels) --pixels;
  tile.pixels = even_part(width.out, pixels);
  tile.across = divide_up(width.out, tile.pixels);
  tile.in_pixels = in_pixels(tile.pixels);
  tile.planes = even_part(g.planes, most_in_pixels / tile.in_pixels);
  return true;
}

// A tall tile runs through its `lead` rows once, but a last wave that is half empty wastes more.
inline int rows_for_whole_waves(int height, int64_t strips, int lead, int resident) {
  // In rows' worth of time. The second half of a round takes about as long as two.
  const auto cost = [&](int rows) {
    const int64_t waves = (strips * divide_up(height, rows) + resident - 1) / resident;
    return waves * (rows + lead + 2 * divide_up(rows, kReducedRows));
  };
  int best = 1;
  for (int rows = 2; rows <= std::min(height, 64); ++rows) {
    if (cost(rows) < cost(best)) best = rows;
  }
  return best;
}

}  // namespace opgraft::resize
