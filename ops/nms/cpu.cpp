// The CPU kernels. They take the candidates by descending score, and compare each one only with the
// boxes kept so far.
#include <algorithm>
#include <functional>
#include <unordered_map>

#include "problem.h"
#include "tuning.h"

namespace opgraft::nms {
namespace {

template <class Box>
class KeptBoxes {
 public:
  bool try_adding(const Box& box, float threshold) {
    const auto suppresses = [&](const Box& each) { return iou_exceeds(each, box, threshold); };
    if (std::any_of(boxes_.begin(), boxes_.end(), suppresses)) return false;
    boxes_.push_back(box);
    return true;
  }

 private:
  std::vector<Box> boxes_;
};

// Stores the boxes in batches, as a structure of arrays, so that the bounding-box test vectorises.
// Most batches do not touch the candidate at all, and then cost only the four comparisons.
template <>
class KeptBoxes<AxisAligned> {
 public:
  bool try_adding(const AxisAligned& box, float threshold) {
    for (const Batch& batch : batches_) {
      uint32_t touching = 0;
#pragma GCC unroll 1
      for (uint32_t i = 0; i < kBatch; ++i) {
        const bool across = int{batch.left[i] < box.right} & int{box.left < batch.right[i]};
        const bool down = int{batch.top[i] < box.bottom} & int{box.top < batch.bottom[i]};
        touching |= uint32_t(across & down) << i;
      }
      for (; touching != 0; touching &= touching - 1) {
        const int i = __builtin_ctz(touching);
        const float corners[] = {batch.left[i], batch.top[i], batch.right[i], batch.bottom[i]};
        if (iou_exceeds(AxisAligned(corners), box, threshold)) return false;
      }
    }
    const size_t i = count_++ % kBatch;
    Batch& batch = i == 0 ? batches_.emplace_back() : batches_.back();
    batch.left[i] = box.left;
    batch.top[i] = box.top;
    batch.right[i] = box.right;
    batch.bottom[i] = box.bottom;
    return true;
  }

 private:
  static constexpr uint32_t kBatch = CpuTuning::kKeptBoxesPerBatch;
  struct Batch {
    float left[kBatch], top[kBatch], right[kBatch], bottom[kBatch];
  };

  std::vector<Batch> batches_;
  size_t count_ = 0;
};

template <class T>
std::vector<Key> candidates_of(const DetectionProblem<T>& p, int image) {
  constexpr int kBatch = CpuTuning::kScoresPerBatch;
  const T* scores = p.scores_of(image);
  std::vector<Key> keys;
  for (int begin = 0; begin < p.scores_per_image(); begin += kBatch) {
    const int end = std::min(begin + kBatch, p.scores_per_image());
    int passing = 0;
    for (int i = begin; i < end; ++i) passing += int{scores[i] > p.score_threshold};
    for (int i = begin; passing > 0 && i < end; ++i) {
      if (scores[i] > p.score_threshold && p.is_candidate(scores, i)) {
        keys.push_back(make_key(scores[i], i));
      }
    }
  }
  return keys;
}

template <class Box, class T>
void detect_in(const DetectionProblem<T>& p, int image) {
  std::vector<Key> keys = candidates_of(p, image);
  std::make_heap(keys.begin(), keys.end());  // Cheaper than a sort, since most are never popped.
  std::unordered_map<int, KeptBoxes<Box>> kept;
  std::vector<int> seen(p.classes);
  int count = 0;
  for (auto end = keys.end(); end != keys.begin() && count < p.capacity; --end) {
    const int index = index_of(keys.front());
    std::pop_heap(keys.begin(), end);
    if (seen[index % p.classes]++ >= p.candidates_per_class) continue;
    if (kept[p.group_of(index)].try_adding(p.template box<Box>(image, index), p.iou_threshold)) {
      p.write(image, count++, index);
    }
  }
  p.counts[image] = count;
  for (int row = count; row < p.capacity; ++row) p.write(image, row, -1);
}

}  // namespace

template <class T>
void suppress(const Cpu&, const NmsProblem<T>& p) {
  std::vector<Key> keys(p.size);
  for (int i = 0; i < p.size; ++i) keys[i] = make_key(p.scores[i], i);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  KeptBoxes<AxisAligned> kept;
  int count = 0;
  vectorized([&] {
    for (const Key key : keys) {
      if (kept.try_adding(p.box(index_of(key)), p.iou_threshold)) p.keep[count++] = index_of(key);
    }
  });
  *p.count = count;
}

template <class T>
void detect(const Cpu& ctx, const DetectionProblem<T>& p) {
  ctx.parallel_for(p.images, 1, [&](int64_t begin, int64_t end) {
    for (auto image = int(begin); image < end; ++image) {
      vectorized([&] {
        p.box_size == 5 ? detect_in<Rotated>(p, image) : detect_in<AxisAligned>(p, image);
      });
    }
  });
}

template void suppress(const Cpu&, const NmsProblem<float>&);
template void suppress(const Cpu&, const NmsProblem<half>&);
template void suppress(const Cpu&, const NmsProblem<bfloat16>&);
template void detect(const Cpu&, const DetectionProblem<float>&);
template void detect(const Cpu&, const DetectionProblem<half>&);
template void detect(const Cpu&, const DetectionProblem<bfloat16>&);

}  // namespace opgraft::nms
