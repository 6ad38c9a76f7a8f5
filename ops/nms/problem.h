// The arguments of a call of either op, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>

#include "boxes.h"

namespace opgraft::nms {

// A candidate's sort key: its score in the upper 32 bits, and its inverted index in the lower. In
// descending order of keys, NaNs come first, then higher scores, and ties go to the lower index.
using Key = uint64_t;

OPGRAFT_HD inline Key make_key(float score, int index) {
  const auto bits = bit_cast<uint32_t>(score == 0 ? 0.0F : score);
  const uint32_t order = score != score ? ~0U : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return Key{order} << 32 | ~uint32_t(index);
}

OPGRAFT_HD inline int index_of(Key key) { return int(~uint32_t(key)); }

// The arguments of `nms`.
template <class T>
struct NmsProblem {
  FloatsOr<T> boxes;
  FloatsOr<T> scores;
  int64_t* keep;
  int32_t* count;
  int size;
  float iou_threshold;

  OPGRAFT_HD AxisAligned box(int64_t index) const {
    const float corners[] = {boxes[4 * index], boxes[4 * index + 1], boxes[4 * index + 2],
                             boxes[4 * index + 3]};
    return AxisAligned(corners);
  }
};

// The arguments of `detection_nms`. A candidate is a box and a class, and its index is that of its
// score within the image: box * classes + class.
template <class T>
struct DetectionProblem {
  FloatsOr<T> boxes;
  const T* scores;
  int32_t* counts;
  void* kept_boxes;  // Has the element type of `boxes`.
  T* kept_scores;
  int32_t* kept_classes;
  int32_t* kept_indices;
  int images;
  int size;
  int classes;
  int box_size;  // 4 for axis-aligned boxes, and 5 for rotated ones.
  int capacity;  // The output rows of each image.
  int background_class;
  int candidates_per_class;
  float score_threshold;
  float iou_threshold;
  bool has_box_per_class;
  bool class_agnostic;
  bool best_class_only;
  bool center_boxes;

  OPGRAFT_HD int scores_per_image() const { return size * classes; }
  OPGRAFT_HD const T* scores_of(int image) const {
    return scores + int64_t{image} * scores_per_image();
  }

  // Candidates suppress only those of their own group.
  OPGRAFT_HD int group_of(int index) const { return class_agnostic ? 0 : index % classes; }

  // Applies `background_class` and `best_class_only` to a score that has passed the threshold.
  OPGRAFT_HD bool is_candidate(const T* image_scores, int index) const {
    const int label = index % classes;
    if (label == background_class) return false;
    const float score = image_scores[index];
    for (int other = 0; best_class_only && other < classes; ++other) {
      const float other_score = image_scores[index - label + other];
      const bool wins = other_score > score || (other_score == score && other < label);
      if (wins && other != background_class) return false;
    }
    return true;
  }

  // Axis-aligned boxes are converted to corners.
  OPGRAFT_HD void read_box(int image, int index, float (&to)[5]) const {
    const int64_t flat = int64_t{image} * scores_per_image() + index;
    const int64_t box = has_box_per_class ? flat : int64_t{image} * size + index / classes;
    for (int i = 0; i < 5; ++i) to[i] = i < box_size ? boxes[box * box_size + i] : 0;
    for (int axis = 0; axis < 2; ++axis) {
      if (!center_boxes || box_size == 5) break;
      const float half_size = to[axis + 2] / 2;
      to[axis + 2] = to[axis] + half_size;
      to[axis] -= half_size;
    }
  }

  template <class Box>
  OPGRAFT_HD Box box(int image, int index) const {
    float read[5];
    read_box(image, index, read);
    return Box(read);
  }

  // Writes a candidate to a row of the outputs. An index of -1 writes padding.
  OPGRAFT_HD void write(int image, int row, int index) const {
    const int64_t at = int64_t{image} * capacity + row;
    float read[5] = {};
    if (index >= 0) read_box(image, index, read);
    for (int i = 0; i < 5; ++i) {
      if (i == box_size) break;
      if (boxes.is_fp32()) {
        static_cast<float*>(kept_boxes)[at * box_size + i] = read[i];
      } else {
        static_cast<T*>(kept_boxes)[at * box_size + i] = read[i];
      }
    }
    kept_scores[at] = index < 0 ? T(0) : scores_of(image)[index];
    kept_classes[at] = index < 0 ? -1 : index % classes;
    kept_indices[at] = index < 0 ? -1 : index / classes;
  }
};

// The most bytes that a kept box takes in the workspace of a CUDA call.
inline constexpr int kKeptBytes = 32;

template <class T>
void suppress(const Cpu& ctx, const NmsProblem<T>& p);
template <class T>
void suppress(const Cuda& ctx, const NmsProblem<T>& p);
template <class T>
void detect(const Cpu& ctx, const DetectionProblem<T>& p);
template <class T>
void detect(const Cuda& ctx, const DetectionProblem<T>& p);

}  // namespace opgraft::nms
