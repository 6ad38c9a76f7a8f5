#include "cpu_row.h"

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace opgraft::resize {
namespace {

constexpr int kDotLanes = 8;
constexpr int kMostShuffledTaps = 12;

template <int N>
struct VectorOf {
  typedef float type
      __attribute__((vector_size(N * sizeof(float))));  // NOLINT(modernize-use-using)
};

// Each output pixel is a weighted sum of input pixels, N channels at a time. What spills past a
// pixel's last channel is overwritten by the next pixel.
template <int N>
void sum_pixels(const WeightTable& table, int pixels, int64_t channels, const float* in,
                float* out) {
  for (int x = 0; x < pixels; ++x, out += channels) {
    const auto [begin, count, weights] = table[x];
    for (int64_t channel = 0; channel < channels; channel += N) {
      const float* source = in + begin * channels + channel;
      typename VectorOf<N>::type sum;
      typename VectorOf<N>::type values;
      std::memcpy(&sum, source, sizeof sum);
      sum *= weights[0];
      for (int k = 1; k < count; ++k) {
        std::memcpy(&values, source + k * channels, sizeof values);
        sum += weights[k] * values;
      }
      std::memcpy(out + channel, &sum, sizeof sum);
    }
  }
}

void sum_scalars(const WeightTable& table, int pixels, const float* in, float* out) {
  for (int x = 0; x < pixels; ++x) {
    const auto [begin, count, weights] = table[x];
    float sum = weights[0] * in[begin];
    for (int k = 1; k < count; ++k) sum += weights[k] * in[begin + k];
    out[x] = sum;
  }
}

// For long windows in a single channel.
void dot_products(const WeightTable& table, int pixels, const float* in, float* out) {
  using Vector = VectorOf<kDotLanes>::type;
  constexpr int kRun = 64 * kDotLanes;  // Summing in runs keeps the error of a huge window small.
  for (int x = 0; x < pixels; ++x) {
    const auto [begin, count, weights] = table[x];
    Vector total{};
    for (int run = 0; run < count; run += kRun) {
      Vector sum{};
      for (int k = run; k < std::min(count, run + kRun); k += kDotLanes) {
        Vector factors;
        Vector values;
        std::memcpy(&factors, weights + k, sizeof factors);
        std::memcpy(&values, in + begin + k, sizeof values);
        sum += factors * (factors != 0 ? values : Vector{});  // A NaN past the window stays out.
      }
      total += sum;
    }
    out[x] = ((total[0] + total[4]) + (total[2] + total[6])) +
             ((total[1] + total[5]) + (total[3] + total[7]));
  }
}

#ifdef __x86_64__
struct Shuffles {
  const int* starts;
  const int* indices;
  const float* weights;
  int taps;
};

__attribute__((target(OPGRAFT_AVX512))) void shuffle_avx512(Shuffles s, int64_t length,
                                                            const float* in, float* out) {
  for (int64_t at = 0; at < length; at += 16) {
    __m512 sum = _mm512_set1_ps(-0.0F);
    for (int k = 0; k < s.taps; ++k, s.indices += 16, s.weights += 16) {
      const float* source = in + *s.starts++;
      const __m512 values = _mm512_permutex2var_ps(
          _mm512_loadu_ps(source), _mm512_loadu_si512(s.indices), _mm512_loadu_ps(source + 16));
      sum = _mm512_fmadd_ps(_mm512_loadu_ps(s.weights), values, sum);
    }
    _mm512_storeu_ps(out + at, sum);
  }
}

__attribute__((target(OPGRAFT_AVX2))) void shuffle_avx2(Shuffles s, int64_t length, const float* in,
                                                        float* out) {
  for (int64_t at = 0; at < length; at += 8) {
    __m256 sum = _mm256_set1_ps(-0.0F);
    for (int k = 0; k < s.taps; ++k, s.indices += 8, s.weights += 8) {
      const float* source = in + *s.starts++;
      const __m256i indices = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(s.indices));
      const __m256 values =
          _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(source), indices),
                           _mm256_permutevar8x32_ps(_mm256_loadu_ps(source + 8), indices),
                           _mm256_castsi256_ps(_mm256_slli_epi32(indices, 28)));
      sum = _mm256_fmadd_ps(_mm256_loadu_ps(s.weights), values, sum);
    }
    _mm256_storeu_ps(out + at, sum);
  }
}
#endif

bool takes_dot_products(const Axis& width, int channels) {
  return channels == 1 && width.max_taps > 4;
}

}  // namespace

RowResizer::RowResizer(const Geometry& g)
    : width_(g.width),
      channels_(g.channels),
      table_(g.width, takes_dot_products(g.width, g.channels) ? kDotLanes : 1) {
  const int lanes = best_isa() == Isa::avx512 ? 16 : best_isa() == Isa::avx2 ? 8 : 0;
  const int64_t rows = int64_t{g.planes} * g.depth.out * g.height.out;
  const bool repays_planning = rows >= 8 && channels_ < lanes / 2;
  if (repays_planning && width_.max_taps <= kMostShuffledTaps && plan_shuffles(lanes)) {
    lanes_ = lanes;
  }
}

bool RowResizer::plan_shuffles(int lanes) {
  const int length = width_.out * channels_;
  const int taps = width_.max_taps;
  starts_.resize(size_t(divide_up(length, lanes)) * taps);
  indices_.resize(starts_.size() * lanes);
  weights_.resize(indices_.size());

  for (size_t shuffle = 0; shuffle < starts_.size(); ++shuffle) {
    const int first = int(shuffle / taps) * lanes;
    const int k = int(shuffle % taps);
    int* indices = &indices_[shuffle * lanes];
    for (int lane = 0; lane < lanes; ++lane) {
      const int element = first + std::min(lane, length - 1 - first);
      const auto [begin, count, weights] = table_[element / channels_];
      // A short window repeats its last input with weight 0, which a mean of infinities rules out.
      if (k >= count && width_.filter == Filter::box) return false;
      indices[lane] = (begin + std::min(k, count - 1)) * channels_ + element % channels_;
      weights_[shuffle * lanes + lane] = k < count ? weights[k] : 0;
    }
    const auto [lowest, highest] = std::minmax_element(indices, indices + lanes);
    if (*highest - *lowest >= 2 * lanes) return false;
    starts_[shuffle] = *lowest;
    for (int lane = 0; lane < lanes; ++lane) indices[lane] -= starts_[shuffle];
  }
  return true;
}

void RowResizer::operator()(const float* in, float* out) const {
#ifdef __x86_64__
  if (lanes_ != 0) {
    const Shuffles shuffles{starts_.data(), indices_.data(), weights_.data(), width_.max_taps};
    const int64_t length = int64_t{width_.out} * channels_;
    return (lanes_ == 16 ? shuffle_avx512 : shuffle_avx2)(shuffles, length, in, out);
  }
#endif
  vectorized([&] {
    if (takes_dot_products(width_, channels_)) return dot_products(table_, width_.out, in, out);
    if (channels_ == 1) return sum_scalars(table_, width_.out, in, out);
    if (channels_ <= 4) return sum_pixels<4>(table_, width_.out, channels_, in, out);
    sum_pixels<8>(table_, width_.out, channels_, in, out);
  });
}

}  // namespace opgraft::resize
