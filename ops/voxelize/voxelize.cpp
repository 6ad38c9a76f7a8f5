// The definitions of the ops. docs/ops/voxelize.md gives their meaning.
#include <opgraft/opgraft.h>

#include "workspace.h"

namespace opgraft {
namespace {

using VoxelSize = SmallList<float, 3>;
using Range = SmallList<float, 6>;

voxel::Grid make_grid(const VoxelSize& voxel_size, const Range& range) {
  voxel::Grid grid{};
  for (int axis = 0; axis < 3; ++axis) {
    grid.origin[axis] = range[axis];
    grid.cell_size[axis] = voxel_size[axis];
    grid.cells[axis] = std::round((range[3 + axis] - range[axis]) / voxel_size[axis]);
  }
  return grid;
}

// Checks what both ops take, and returns the number of frames.
Dim check_inputs(Rule& r, const VoxelSize& voxel_size, const Range& range, const Shape& points,
                 const std::optional<Shape>& point_count) {
  r.require(voxel_size.size() == 3, "voxel_size must have 3 numbers: x, y and z");
  r.require(range.size() == 6,
            "coors_range must have 6 numbers: the lower x, y, z, then the upper");
  const voxel::Grid grid = make_grid(voxel_size, range);
  for (int axis = 0; axis < 3; ++axis) {
    r.require(grid.cell_size[axis] > 0, "voxel_size must be positive");
    r.require(grid.cells[axis] >= 1 && grid.cells[axis] <= 2'000'000,
              "coors_range must span 1 to 2,000,000 voxels along each axis");
  }
  const std::string layout = "points must be [N, C] or [B, N, C], with x, y and z first";
  r.require(points.rank() == 2 || points.rank() == 3, layout);
  r.require(points[-1] >= 3, layout);
  const Dim frames = points.rank() == 3 ? points[0] : 1;
  r.require(frames <= UINT16_MAX && points[-1] <= UINT16_MAX,
            "there must be at most 65,535 frames, and as many channels");
  r.require(max(frames, 1) * points[-2] <= 500'000'000, "there must be at most 500,000,000 points");
  if (point_count) {
    r.require((*point_count)[0] == frames, "point_count must have one count for each frame");
  }
  return frames;
}

template <class T>
voxel::Frames make_frames(const In<T>& points, const Maybe<int32_t, 1>& point_count) {
  return {point_count ? point_count.data() : nullptr, points.rank() == 3 ? int(points.size(0)) : 1,
          int(points.size(-2))};
}

struct Voxelize {
  VoxelSize voxel_size;
  Range coors_range;
  int64_t max_points = 0;
  int64_t max_voxels = 0;
  bool mean = false;
  bool truncate = false;

  static constexpr auto schema =
      op("opgraft::voxelize")
          .inputs("points", "point_count")
          .outputs("voxels", "indices", "num_points", "count", "occupied")
          .required_attr("voxel_size", &Voxelize::voxel_size)
          .required_attr("coors_range", &Voxelize::coors_range)
          .required_attr("max_points", &Voxelize::max_points)
          .required_attr("max_voxels", &Voxelize::max_voxels)
          .attr("mean", &Voxelize::mean)
          .attr("truncate", &Voxelize::truncate)
          .doc("Groups points into voxels or pillars, in mmcv's order, at a fixed capacity.");

  Shapes shape(Rule& r, Shape points, std::optional<Shape> point_count) const {
    const Dim frames = check_inputs(r, voxel_size, coors_range, points, point_count);
    r.require(max_points >= 1 && max_points <= kMaxInt32Count,
              "max_points must be from 1 to 2,000,000,000");
    r.require(max_voxels >= 0 && max_voxels <= kMaxInt32Count,
              "max_voxels must be from 0 to 2,000,000,000");
    const Dim rows = frames * max_voxels;
    const Shape voxels = mean ? Shape{rows, points[-1]} : Shape{rows, max_points, points[-1]};
    r.require(voxels.numel() <= kMaxInt32Count, "voxels must have at most 2,000,000,000 elements");
    voxel::reserve<voxel::CpuWorkspace>(r, Device::cpu, frames, points[-2]);
    voxel::reserve<voxel::CudaWorkspace>(r, Device::cuda, frames, points[-2]);
    return {voxels, {rows, 4}, {rows}, {1}, {frames}};
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const Voxelize& op, In<T> points, Maybe<int32_t, 1> point_count,
                  Out<T> voxels, Out<int32_t, 2> indices, Out<int32_t, 1> num_points,
                  Out<int32_t, 1> count, Out<int32_t, 1> occupied) {
    voxel::Problem<T> p{};
    p.frames = make_frames(points, point_count);
    p.grid = make_grid(op.voxel_size, op.coors_range);
    p.points = {points.data(), int(points.size(-1))};
    p.voxels = voxels.data();
    p.indices = indices.data();
    p.num_points = num_points.data();
    p.count = count.data();
    p.occupied = occupied.data();
    p.max_points = int(op.max_points);
    p.max_voxels = int(op.max_voxels);
    p.mean = op.mean;
    p.truncate = op.truncate;
    voxel::voxelize(ctx, p);
  }
};

struct DynamicVoxelize {
  VoxelSize voxel_size;
  Range coors_range;

  static constexpr auto schema =
      op("opgraft::dynamic_voxelize")
          .inputs("points", "point_count")
          .outputs("cells")
          .required_attr("voxel_size", &DynamicVoxelize::voxel_size)
          .required_attr("coors_range", &DynamicVoxelize::coors_range)
          .doc("The z, y and x of each point's voxel, or -1, as mmcv's dynamic voxelization.");

  Shape shape(Rule& r, Shape points, std::optional<Shape> point_count) const {
    check_inputs(r, voxel_size, coors_range, points, point_count);
    points[-1] = 3;
    return points;
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const DynamicVoxelize& op, In<T> points, Maybe<int32_t, 1> point_count,
                  Out<int32_t> cells) {
    voxel::find_cells(ctx, voxel::FindCell<T>{make_frames(points, point_count),
                                              make_grid(op.voxel_size, op.coors_range),
                                              {points.data(), int(points.size(-1))},
                                              cells.data()});
  }
};

}  // namespace

OPGRAFT_REGISTER(Voxelize);
OPGRAFT_REGISTER(DynamicVoxelize);

}  // namespace opgraft
