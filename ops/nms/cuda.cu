// Launches the CUDA kernels.
#include <algorithm>

#include "detect.cuh"
#include "suppress.cuh"

namespace opgraft::nms {
namespace {

template <int N, class T>
void launch_listing(const Cuda& ctx, const DetectionProblem<T>& p, const CandidateLists& lists) {
  // At least one block is needed: the next kernel waits for this one, and only through it for the
  // kernel that zeroes the counters.
  const int per_image = std::max(divide_up(p.scores_per_image(), N * kListThreads), 1);
  ctx.launch({int64_t{per_image} * p.images, kListThreads, 0, kProgrammaticDependentLaunch},
             list_candidates<T, N>, p, lists, FastDivmod(per_image));
}

}  // namespace

template <class T>
void suppress(const Cuda& ctx, const NmsProblem<T>& p) {
  if (p.size == 0) return clear(ctx, p.count, 1);
  SortedBoxes sorted{ctx.scratch<AxisAligned>(p.size), ctx.scratch<int>(p.size),
                     ctx.scratch<int>(2 * int64_t{p.size}), nullptr};
  sorted.totals = sorted.kept + p.size;
  ctx.launch({divide_up(p.size, kRankedPerBlock), kRankThreads}, rank_boxes<T>, p, sorted);
  ctx.launch({divide_up(p.size, kThreads), kThreads, 0, kProgrammaticDependentLaunch},
             suppress_tiles, sorted, p.size, p.iou_threshold, p.keep, p.count);
}

template <class T>
void detect(const Cuda& ctx, const DetectionProblem<T>& p) {
  const int64_t images = p.images;
  CandidateLists lists{};
  lists.sizes = ctx.scratch<int>(images * (1 + p.classes));
  lists.seen = lists.sizes + images;
  lists.keys = ctx.scratch<Key>(images * p.scores_per_image());
  lists.kept =
      ctx.scratch<uint8_t>(images * std::min(p.capacity, p.scores_per_image()) * kKeptBytes);
  clear(ctx, lists.sizes, images * (1 + p.classes));
  if (is_pack_aligned(p.scores, p.scores_per_image())) {
    launch_listing<kPack<T>>(ctx, p, lists);
  } else {
    launch_listing<1>(ctx, p, lists);
  }
  ctx.launch({images, kThreads, 0, kProgrammaticDependentLaunch},
             p.box_size == 5 ? select_detections<T, Rotated> : select_detections<T, AxisAligned>, p,
             lists);
}

template void suppress(const Cuda&, const NmsProblem<float>&);
template void suppress(const Cuda&, const NmsProblem<half>&);
template void suppress(const Cuda&, const NmsProblem<bfloat16>&);
template void detect(const Cuda&, const DetectionProblem<float>&);
template void detect(const Cuda&, const DetectionProblem<half>&);
template void detect(const Cuda&, const DetectionProblem<bfloat16>&);

}  // namespace opgraft::nms
