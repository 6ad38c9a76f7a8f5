// Chooses among the CUDA algorithms.
#include "atomics.cuh"
#include "listed_rows.cuh"
#include "segments.cuh"
#include "sorted_rows.cuh"

namespace opgraft::reducing {

template <class T>
void scatter(const Cuda& ctx, const ScatterProblem<T>& p) {
  if (p.sorts_rows) return reduce_segments(ctx, as_segments(ctx, p));
  if constexpr (!std::is_integral_v<T>) {
    if (is_worth_listing(p)) return scatter_with_lists(ctx, p);
  }
  scatter_with_atomics(ctx, p);
}

template void scatter(const Cuda&, const ScatterProblem<float>&);
template void scatter(const Cuda&, const ScatterProblem<half>&);
template void scatter(const Cuda&, const ScatterProblem<bfloat16>&);
template void scatter(const Cuda&, const ScatterProblem<int32_t>&);
template void scatter(const Cuda&, const ScatterProblem<int64_t>&);
template void reduce_segments(const Cuda&, const SegmentProblem<float>&);
template void reduce_segments(const Cuda&, const SegmentProblem<half>&);
template void reduce_segments(const Cuda&, const SegmentProblem<bfloat16>&);
template void reduce_segments(const Cuda&, const SegmentProblem<int32_t>&);
template void reduce_segments(const Cuda&, const SegmentProblem<int64_t>&);

}  // namespace opgraft::reducing
