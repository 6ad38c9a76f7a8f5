// The calls of both ops as the kernels see them.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>

#include "boxes.h"

namespace opgraft::nms {

// A candidate. The larger key comes first: that of a NaN, of the higher score, of the lower index.
using Key = uint64_t;

OPGRAFT_HD inline Key make_key(float score, int index) {
  const auto bits = bit_cast<uint32_t>(score == 0 ? 0.0F : score);
  const uint32_t order = score != score ? ~0U : bits >> 31 != 0 ? ~bits : bits | 1U << 31;
  return Key{order} << 32 | ~uint32_t(index);
}

OPGRAFT_HD inline int index_of(Key key) { return int(~uint32_t(key)); }

// `nms`. On CUDA, a block takes this many boxes.
inline constexpr int kTileBoxes = 1024;

template <class T>
struct Suppression {
  FloatsOr<T> boxes;
  FloatsOr<T> scores;
  int64_t* keep;
  int32_t* count;
  int size;
  float iou_threshold;

  OPGRAFT_HD Upright box(int64_t index) const {
    const float corners[] = {boxes[4 * index], boxes[4 * index + 1], boxes[4 * index + 2],
                             boxes[4 * index + 3]};
    return Upright(corners);
  }
};

// `detection_nms`. A candidate's index is that of its score within the image.
template <class T>
struct Detection {
  FloatsOr<T> boxes;
  const T* scores;
  int32_t* counts;
  void* kept_boxes;  // Of the type of `boxes`.
  T* kept_scores;
  int32_t* kept_classes;
  int32_t* kept_indices;
  int images;
  int size;
  int classes;
  int numbers;
  int capacity;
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

  // For a score that has passed the threshold.
  OPGRAFT_HD bool is_candidate(const T* image_scores, int index) const {
    const int label = index % classes;
    if (label == background_class) return false;
    const float score = image_scores[index];
    for (int other = 0; best_class_only && other < classes; ++other) {
      const float rival = image_scores[index - label + other];
      const bool wins = rival > score || (rival == score && other < label);
      if (wins && other != background_class) return false;
    }
    return true;
  }

  // Upright boxes come as corners.
  OPGRAFT_HD void read_numbers(int image, int index, float (&to)[5]) const {
    const int64_t flat = int64_t{image} * scores_per_image() + index;
    const int64_t box = has_box_per_class ? flat : int64_t{image} * size + index / classes;
    for (int i = 0; i < 5; ++i) to[i] = i < numbers ? boxes[box * numbers + i] : 0;
    for (int axis = 0; axis < 2; ++axis) {
      if (!center_boxes || numbers == 5) break;
      const float reach = to[axis + 2] / 2;
      to[axis + 2] = to[axis] + reach;
      to[axis] -= reach;
    }
  }

  template <class Box>
  OPGRAFT_HD Box box(int image, int index) const {
    float read[5];
    read_numbers(image, index, read);
    return Box(read);
  }

  // An index of -1 writes padding.
  OPGRAFT_HD void write(int image, int row, int index) const {
    const int64_t at = int64_t{image} * capacity + row;
    float read[5] = {};
    if (index >= 0) read_numbers(image, index, read);
    for (int i = 0; i < 5; ++i) {
      if (i == numbers) break;
      if (boxes.is_fp32()) {
        static_cast<float*>(kept_boxes)[at * numbers + i] = read[i];
      } else {
        static_cast<T*>(kept_boxes)[at * numbers + i] = read[i];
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
void suppress(const Cpu& ctx, const Suppression<T>& p);
template <class T>
void suppress(const Cuda& ctx, const Suppression<T>& p);
template <class T>
void detect(const Cpu& ctx, const Detection<T>& p);
template <class T>
void detect(const Cuda& ctx, const Detection<T>& p);

}  // namespace opgraft::nms
