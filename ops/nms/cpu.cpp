// The CPU kernels. Each candidate, from the best on, meets only the boxes kept before it.
#include <algorithm>
#include <functional>
#include <unordered_map>

#include "problem.h"

namespace opgraft::nms {
namespace {

template <class Box>
class Kept {
 public:
  bool try_adding(const Box& box, float threshold) {
    const auto suppresses = [&](const Box& each) { return overlap(each, box, threshold); };
    if (std::any_of(boxes_.begin(), boxes_.end(), suppresses)) return false;
    boxes_.push_back(box);
    return true;
  }

 private:
  std::vector<Box> boxes_;
};

// A vector's worth at a time. Most runs touch the box nowhere, and then cost four comparisons.
template <>
class Kept<Upright> {
 public:
  bool try_adding(const Upright& box, float threshold) {
    for (const Run& run : runs_) {
      uint32_t touching = 0;
#pragma GCC unroll 1
      for (uint32_t i = 0; i < kRun; ++i) {
        const bool across = int{run.left[i] < box.right} & int{box.left < run.right[i]};
        const bool down = int{run.top[i] < box.bottom} & int{box.top < run.bottom[i]};
        touching |= uint32_t(across & down) << i;
      }
      for (; touching != 0; touching &= touching - 1) {
        const int i = __builtin_ctz(touching);
        const float corners[] = {run.left[i], run.top[i], run.right[i], run.bottom[i]};
        if (overlap(Upright(corners), box, threshold)) return false;
      }
    }
    const size_t i = count_++ % kRun;
    Run& run = i == 0 ? runs_.emplace_back() : runs_.back();
    run.left[i] = box.left;
    run.top[i] = box.top;
    run.right[i] = box.right;
    run.bottom[i] = box.bottom;
    return true;
  }

 private:
  static constexpr uint32_t kRun = 32;
  struct Run {
    float left[kRun], top[kRun], right[kRun], bottom[kRun];
  };

  std::vector<Run> runs_;
  size_t count_ = 0;
};

template <class T>
std::vector<Key> candidates_of(const Detection<T>& p, int image) {
  constexpr int kRun = 64;
  const T* scores = p.scores_of(image);
  std::vector<Key> keys;
  for (int begin = 0; begin < p.scores_per_image(); begin += kRun) {
    const int end = std::min(begin + kRun, p.scores_per_image());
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
void detect_in(const Detection<T>& p, int image) {
  std::vector<Key> keys = candidates_of(p, image);
  std::make_heap(keys.begin(), keys.end());  // Most are never reached.
  std::unordered_map<int, Kept<Box>> kept;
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
void suppress(const Cpu&, const Suppression<T>& p) {
  std::vector<Key> keys(p.size);
  for (int i = 0; i < p.size; ++i) keys[i] = make_key(p.scores[i], i);
  std::sort(keys.begin(), keys.end(), std::greater<>());
  Kept<Upright> kept;
  int count = 0;
  vectorized([&] {
    for (const Key key : keys) {
      if (kept.try_adding(p.box(index_of(key)), p.iou_threshold)) p.keep[count++] = index_of(key);
    }
  });
  *p.count = count;
}

template <class T>
void detect(const Cpu& ctx, const Detection<T>& p) {
  ctx.parallel_for(p.images, 1, [&](int64_t begin, int64_t end) {
    for (auto image = int(begin); image < end; ++image) {
      vectorized(
          [&] { p.numbers == 5 ? detect_in<Rotated>(p, image) : detect_in<Upright>(p, image); });
    }
  });
}

template void suppress(const Cpu&, const Suppression<float>&);
template void suppress(const Cpu&, const Suppression<half>&);
template void suppress(const Cpu&, const Suppression<bfloat16>&);
template void detect(const Cpu&, const Detection<float>&);
template void detect(const Cpu&, const Detection<half>&);
template void detect(const Cpu&, const Detection<bfloat16>&);

}  // namespace opgraft::nms
