#include "cpu_shuffles.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace opgraft::resize {
namespace {

#ifdef __x86_64__
struct Cursor {
  const int* start;
  const int* end;
  const int* indices;
  const float* weights;
  int taps;
  int advance;
};

// kTaps equals at.taps, or is 0 for any number. Sums start at -0, the only exact additive identity:
// starting at +0 would turn a result of -0 into +0.
template <int kTaps>
__attribute__((target(OPGRAFT_AVX512))) void run_avx512(Cursor at, const float* in, float* out) {
  for (; at.start < at.end; out += at.advance) {
    __m512 sum = _mm512_set1_ps(-0.0F);
    for (int k = 0; k < (kTaps ? kTaps : at.taps); ++k, at.indices += 16, at.weights += 16) {
      const float* source = in + *at.start++;
      const __m512 values = _mm512_permutex2var_ps(
          _mm512_loadu_ps(source), _mm512_loadu_si512(at.indices), _mm512_loadu_ps(source + 16));
      sum = kTaps == 1 ? values : _mm512_fmadd_ps(_mm512_loadu_ps(at.weights), values, sum);
    }
    _mm512_storeu_ps(out, sum);
  }
}

template <int kTaps>
__attribute__((target(OPGRAFT_AVX2))) void run_avx2(Cursor at, const float* in, float* out) {
  for (; at.start < at.end; out += at.advance) {
    __m256 sum = _mm256_set1_ps(-0.0F);
    for (int k = 0; k < (kTaps ? kTaps : at.taps); ++k, at.indices += 8, at.weights += 8) {
      const float* source = in + *at.start++;
      const __m256i indices = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at.indices));
      const __m256 values =
          _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(source), indices),
                           _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + 8), indices),
                           _mm256_castsi256_ps(_mm256_slli_epi32(indices, 28)));
      sum = kTaps == 1 ? values : _mm256_fmadd_ps(_mm256_loadu_ps(at.weights), values, sum);
    }
    _mm256_storeu_ps(out, sum);
  }
}

template <int kTaps>
void run(int lanes, const Cursor& start, const float* in, float* out) {
  (lanes == 16 ? run_avx512<kTaps> : run_avx2<kTaps>)(start, in, out);
}
#endif

}  // namespace

Shuffles::Shuffles(const Geometry& g, const WeightTable& table)
    : lanes_(best_lanes()), taps_(g.width.max_taps) {
  const bool has_enough_rows =
      int64_t{g.planes} * g.depth.out * g.height.out >= CpuTuning::kMinShuffleRows;
  constexpr int kAvx2Lanes = 8;  // Narrower vectors have no variable shuffle.
  if (lanes_ < kAvx2Lanes || g.channels >= lanes_ / CpuTuning::kShuffleLanesPerChannel ||
      !has_enough_rows)
    return;

  const int min_lanes = std::max(g.channels + CpuTuning::kMinShuffleLanesOverChannels,
                                 taps_ * CpuTuning::kMinShuffleLanesPerThreeTaps / 3);
  advance_ = int(std::min<double>(lanes_, (2 * lanes_ - 1) / std::max(g.width.step, 1.0) + 1));
  for (; advance_ >= min_lanes; --advance_) {
    if (plan(g, table)) return;
  }
  starts_.clear();
}

bool Shuffles::plan(const Geometry& g, const WeightTable& table) {
  starts_.resize(size_t(divide_up(g.out_row(), advance_)) * taps_);
  indices_.assign(starts_.size() * lanes_, 0);
  weights_.assign(indices_.size(), 0);

  for (size_t shuffle = 0; shuffle < starts_.size(); ++shuffle) {
    const int first = int(shuffle / taps_) * advance_;
    const int used = std::min(advance_, g.out_row() - first);
    const int k = int(shuffle % taps_);
    int* indices = &indices_[shuffle * lanes_];
    for (int lane = 0; lane < used; ++lane) {
      const auto [begin, count, weights] = table[(first + lane) / g.channels];
      // A short window is padded by repeating its last input with the weight 0. For a box filter,
      // that would turn an infinite mean into NaN.
      if (k >= count && g.width.filter == Filter::box) return false;
      indices[lane] = (begin + std::min(k, count - 1)) * g.channels + (first + lane) % g.channels;
      weights_[shuffle * lanes_ + lane] = k < count ? weights[k] : 0;
    }
    const auto [lowest, highest] = std::minmax_element(indices, indices + used);
    if (*highest - *lowest >= 2 * lanes_) return false;
    starts_[shuffle] = *lowest;
    for (int lane = 0; lane < used; ++lane) indices[lane] -= starts_[shuffle];
  }
  return true;
}

void Shuffles::operator()([[maybe_unused]] const float* in, [[maybe_unused]] float* out) const {
#ifdef __x86_64__
  const Cursor start{starts_.data(),  starts_.data() + starts_.size(),
                     indices_.data(), weights_.data(),
                     taps_,           advance_};
  if (taps_ == 1) return run<1>(lanes_, start, in, out);
  if (taps_ == 2) return run<2>(lanes_, start, in, out);
  if (taps_ == 4) return run<4>(lanes_, start, in, out);
  run<0>(lanes_, start, in, out);
#endif
}

}  // namespace opgraft::resize
