#include "grid_sample.h"

namespace opgraft {

Shape GridSample::shape(Rule& r, Shape x, Shape grid) const {
  r.require(x.rank() == 4 || x.rank() == 5, "x must be [N, C, H, W] or [N, C, D, H, W]");
  r.require(grid.rank() == x.rank(), "grid must have the rank of x");
  r.require(grid[0] == x[0], "grid must have the batch size of x");
  r.require(grid[-1] == x.rank() - 2, "grid's last extent must be 2 for 4-D x and 3 for 5-D x");

  Shape y{x[0], x[1]};
  Dim pixels = 1;
  Dim points = x[0];
  for (int axis = 2; axis < x.rank(); ++axis) {
    r.require(x[axis] <= kMaxSampledExtent, "x's spatial extents must be at most 16,000,000");
    y.push_back(grid[axis - 1]);
    pixels = pixels * x[axis];
    points = points * grid[axis - 1];
  }
  r.require(pixels > 0 || y.numel() == 0, "x must have a pixel to sample");

  // The kernels count these three in 32 bits, with room to round up, and their products in 64.
  r.require(pixels <= kMaxInt32Count, "one channel of x must have at most 2,000,000,000 pixels");
  r.require(points <= kMaxInt32Count, "grid must have at most 2,000,000,000 points");
  r.require(x[1] <= kMaxInt32Count, "x must have at most 2,000,000,000 channels");

  using grid_sample::kTexelChannels;
  const int rows = x.rank() == 4 ? taps() : taps() * taps();
  const Dim planes = x[0] * ceil_div(x[1], kTexelChannels) * kTexelChannels;
  const Condition interleaves =
      r.on(Device::cuda) && grid_sample::may_interleave(rows, x[1], x[0] * pixels, points);
  r.scratch<bool>(select(interleaves, 1, 0));
  r.scratch<uint8_t>(select(interleaves, planes * pixels * r.element_size(0), 0));
  return y;
}

OPGRAFT_REGISTER(GridSample);

}  // namespace opgraft
