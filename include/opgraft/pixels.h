// For kernels that gather from images: bilinear taps, and a cache-friendly order of pixels. A "tap"
// is one input pixel that an interpolation reads, together with its weight.
#pragma once

#include <opgraft/math.h>

namespace opgraft {

// The four pixels around the point (y, x), as row-major indices plus `first`, and their weights
// times `scale`. A pixel outside the image has the index -1, as have all four if a coordinate is
// NaN. Pixel centres are at integer coordinates.
struct alignas(16) BilinearTaps {
  int pixels[4];
  float weights[4];

  BilinearTaps() = default;
  OPGRAFT_HD BilinearTaps(float y, float x, int height, int width, float scale = 1, int first = 0) {
    const bool is_near = y > -1 && y < float(height) && x > -1 && x < float(width);
    y = is_near ? y : -2;
    x = is_near ? x : -2;
    const float top = floorf(y);
    const float left = floorf(x);
    for (int tap = 0; tap < 4; ++tap) {
      const int row = int(top) + tap / 2;
      const int column = int(left) + tap % 2;
      const bool is_inside = unsigned(row) < unsigned(height) && unsigned(column) < unsigned(width);
      const float vertical = tap / 2 == 1 ? y - top : 1 - (y - top);
      const float horizontal = tap % 2 == 1 ? x - left : 1 - (x - left);
      pixels[tap] = is_inside ? first + row * width + column : -1;
      weights[tap] = vertical * scale * horizontal;
    }
  }
};

struct Pixel {
  int y;
  int x;
};

// The index-th pixel in tiled order. The image is cut into blocks of `rows` by `columns`, which may
// be smaller at its edges. Both the blocks and the pixels within a block are in row-major order.
OPGRAFT_HD inline Pixel in_block_order(int index, int height, int width, int rows, int columns) {
  const int top = index / width / rows * rows;
  rows = height - top < rows ? height - top : rows;
  index -= top * width;
  const int left = index / rows / columns * columns;
  columns = width - left < columns ? width - left : columns;
  index -= left * rows;
  return {top + index / columns, left + index % columns};
}

}  // namespace opgraft
