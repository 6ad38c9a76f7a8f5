// Ops for the verifier to judge. Each is sound with fault="none", and every other value of `fault`
// plants one mistake of a kind that kernels really have.
#include <opgraft/opgraft.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

using namespace opgraft;

// y = 2 * x, by way of two pieces of scratch memory.
struct Memory {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted::memory").inputs("x").outputs("y").attr("fault", &Memory::fault);
  using dtypes = Types<float>;

  Shape shape(Rule& r, Shape x) const {
    r.scratch<float>(x[0]);
    r.scratch<float>(x[0] + 70);
    return x;
  }

  void cpu(Cpu ctx, In<float, 1> x, Out<float, 1> y) const {
    const int64_t n = x.numel();
    const bool is_reordered = fault == "none, with the scratch taken in another order";
    float* second = is_reordered ? ctx.scratch<float>(n + 70) : nullptr;
    float* first = ctx.scratch<float>(n);
    if (!is_reordered) second = ctx.scratch<float>(n + 70);
    if (fault != "scratch not cleared") std::fill_n(first, n, 0.0F);
    if (fault != "maximum not initialised") std::fill_n(second, n + 70, -INFINITY);
    const bool accumulates = fault == "output not cleared", skips = fault == "zeros not written";
    for (int64_t i = 0; i < n; ++i) {
      first[i] += x[i];
      second[i] = std::isnan(x[i]) ? x[i] : std::fmax(second[i], x[i]);
      if (!skips || x[i] != 0) y[i] = first[i] + second[i] + (accumulates ? y[i] : 0);
    }
    if (fault == "past the output" && n % 4 != 0) y[n] = 0;
    if (fault == "before the output") y[-1] = 0;
    if (fault == "far past the output") y[n + 1000] = 0;
    if (fault == "past the first scratch" && n % 64 != 0) first[n] = 0;
    if (fault == "past the last scratch") second[n + 70] = 0;
    if (fault == "into the input") const_cast<float&>(x[n - 1]) = 0;
    if (fault == "past the input") const_cast<float*>(x.data())[n] = 0;
    if (fault == "reads past the input") y[n - 1] += 0 * x[n];
    if (fault == "reads past the input, unused") static_cast<const volatile float*>(x.data())[n];
    if (fault == "needs alignment" && reinterpret_cast<uintptr_t>(x.data()) % 16 != 0) y[0] = 0;
  }
};
OPGRAFT_REGISTER(Memory);

// y = a + b + c + d + e, all of one shape.
struct Five {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted::five").inputs("a", "b", "c", "d", "e").outputs("y").attr("fault", &Five::fault);
  using dtypes = Types<float, bfloat16>;

  Shape shape(Rule& r, Shape a, Shape b, Shape c, Shape d, Shape e) const {
    r.require(a == b && b == c && c == d && d == e, "the inputs must have one shape");
    return a;
  }

  template <class T>
  void cpu(Cpu, In<T, 2> a, In<T, 2> b, In<T, 2> c, In<T, 2> d, In<T, 2> e, Out<T, 2> y) const {
    const auto sum = [&](int64_t i) { return float(a[i]) + b[i] + c[i] + d[i] + e[i]; };
    const int64_t n = y.numel();
    const int64_t mask = fault == "16-bit index" ? 0xFFFF : -1;
    const bool drops_nan = fault == "drops a NaN of the last input";
    for (int64_t i = 0; i < n; ++i) y[i] = drops_nan && e[i] != e[i] ? 0 : sum(i & mask);
    if (fault == "tail of a vector loop" && n > 4 && n % 4 != 0) y[n - 1] = 0.0F;
    if (fault == "vector path" && y.size(1) % 16 == 0) std::swap(y[0], y[1]);
    if (fault == "one tile only" && y.size(0) > 1024) y(1024, 0) = 0.0F;
    if (fault == "single row" && y.size(0) == 1) y[0] = a[0];
    if (fault == "one of many" && std::is_same_v<T, bfloat16> && n > 100'000) y[77] = sum(77) + 1;
  }
};
OPGRAFT_REGISTER(Five);

// y = gain * x + offsets[channel % size] + shift + scale * bias, with every kind of declaration.
struct Declared {
  std::string fault = "none";
  float gain = 1;
  int64_t shift = 0;
  bool negate = false;
  std::vector<double> offsets = {0, 0};
  static constexpr auto schema = op("planted::declared")
                                     .inputs("x", "scale", "bias")
                                     .outputs("y")
                                     .attr("fault", &Declared::fault)
                                     .attr("gain", &Declared::gain)
                                     .attr("shift", &Declared::shift)
                                     .attr("negate", &Declared::negate)
                                     .attr("offsets", &Declared::offsets)
                                     .channels_last("x", "y")
                                     .tactics(3);
  using dtypes = Types<float>;

  Shape shape(Rule& r, Shape x, std::optional<Shape> scale, std::optional<Shape> bias) const {
    r.require(!offsets.empty(), "offsets must not be empty");
    if (scale) r.require((*scale)[0] == x[1], "scale must be [C]");
    if (bias) r.require((*bias)[0] == 2 * x[1] + 1, "bias must be [2 * C + 1]");
    return x;
  }

  void cpu(Cpu ctx, In<float, 4> x, Maybe<float, 1> scale, Maybe<float, 1> bias,
           Out<float, 4> y) const {
    const float own_gain = fault == "float ignored"  ? 1
                           : fault == "sign ignored" ? std::abs(gain)
                                                     : gain;
    const int64_t own_shift = fault == "integer taken as a flag" ? shift != 0 : shift;
    const size_t period =
        fault == "list cut short" ? std::min<size_t>(offsets.size(), 2) : offsets.size();
    const float no_scale = fault == "omitted input" && bias ? 0 : 1;
    const bool is_negated = negate && !(fault == "one tactic" && ctx.tactic() == 2);
    const int64_t pixels = x.size(2) * x.size(3);
    const int64_t step = fault == "assumes contiguous" ? pixels : x.stride(1);
    const int64_t last = fault == "derived extent" ? 4 : 2 * x.size(1);
    for (int64_t i = 0; i < x.numel(); ++i) {
      const int64_t c = i / step % x.size(1);
      const float sum = own_gain * x[i] + float(offsets[c % period]) + float(own_shift) +
                        (scale ? scale[c] : no_scale) * (bias ? bias[std::min(2 * c, last)] : 1);
      y[i] = is_negated ? -sum : sum;
    }
  }
};
OPGRAFT_REGISTER(Declared);

// The softmax of each row, the index of its first maximum, and x rounded half to even.
struct Rows {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted::rows").inputs("x").outputs("y", "best", "rounded").attr("fault", &Rows::fault);
  using dtypes = Types<float>;

  Shapes shape(Rule& r, Shape x) const {
    r.require(x[1] > 0, "a row must not be empty");
    return {x, {x[0]}, x};
  }

  void cpu(Cpu, In<float, 2> x, Out<float, 2> y, Out<int64_t, 1> best,
           Out<float, 2> rounded) const {
    const bool takes_last = fault == "last of equal maxima";
    const bool rounds_away = fault == "rounds half away", casts = fault == "rounds through int32";
    for (int64_t i = 0; i < x.size(0); ++i) {
      int64_t top = 0;
      for (int64_t j = 0; j < x.size(1); ++j) {
        const bool is_first_nan = std::isnan(x(i, j)) && !std::isnan(x(i, top));
        if (x(i, j) > x(i, top) || is_first_nan || (takes_last && x(i, j) == x(i, top))) top = j;
        rounded(i, j) = rounds_away ? std::round(x(i, j)) : std::nearbyint(x(i, j));
        if (casts && std::isfinite(x(i, j))) rounded(i, j) = float(int32_t(std::llrint(x(i, j))));
      }
      best[i] = top;
      float largest = x(i, top), sum = 0;
      if (fault == "exp overflows" && std::isfinite(largest)) largest = std::min(largest, 1.0F);
      if (fault == "maximum starts at zero" && largest < 0) largest = 0;
      for (int64_t j = 0; j < x.size(1); ++j) sum += y(i, j) = std::exp(x(i, j) - largest);
      if (fault == "sum rounded to fp16") sum = half(sum);
      for (int64_t j = 0; j < x.size(1); ++j) y(i, j) /= sum;
    }
  }
};
OPGRAFT_REGISTER(Rows);

// The greatest of any number of vectors of integers, divided by 4 and rounded down.
struct Greatest {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted::greatest").inputs("parts").outputs("y").attr("fault", &Greatest::fault);
  using dtypes = Types<int64_t>;

  Shape shape(Rule& r, Shapes parts) const {
    for (const Shape& part : parts) r.require(part == parts[0], "the parts must have one shape");
    return parts[0];
  }

  void cpu(Cpu, std::vector<In<int64_t, 1>> parts, Out<int64_t, 1> y) const {
    if (fault == "four parts at most" && parts.size() > 4) parts.resize(4);
    const bool narrows = fault == "through int32", converts = fault == "through double";
    const bool truncates = fault == "rounds towards zero";
    for (int64_t i = 0; i < y.numel(); ++i) {
      int64_t top = parts[0][i];
      for (const auto& part : parts) top = std::max(top, part[i]);
      y[i] = truncates ? top / 4 : (narrows ? int32_t(top) : top) >> 2;
      if (converts) y[i] = int64_t(double(y[i]));
    }
  }
};
OPGRAFT_REGISTER(Greatest);

// A running sum, added up in sequence in fp32, and the total.
struct Scan {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted::scan").inputs("x").outputs("y", "total").attr("fault", &Scan::fault);
  using dtypes = Types<float, half>;

  Shapes shape(Rule&, Shape x) const { return {x, {}}; }

  template <class T>
  void cpu(Cpu, In<T, 1> x, Out<T, 1> y, Out<T, 0> total) const {
    const bool forgets = fault == "carry lost", narrows = fault == "sums in the input's type";
    float sum = 0;
    for (int64_t i = 0; i < x.numel(); ++i) {
      sum = (forgets && i % 8192 == 0 ? 0 : sum) + x[i];
      y[i] = sum;
      if (narrows) sum = y[i];
    }
    if (x.numel() > 0 || fault != "empty input") total() = sum;
  }
};
OPGRAFT_REGISTER(Scan);

// The cost volume of optical flow, in one dimension: a with b at each displacement.
struct Correlation {
  std::string fault = "none";
  int64_t reach = 2;
  static constexpr auto schema = op("planted::correlation")
                                     .inputs("a", "b")
                                     .outputs("y")
                                     .attr("fault", &Correlation::fault)
                                     .required_attr("reach", &Correlation::reach);
  using dtypes = Types<float>;

  Shape shape(Rule& r, Shape a, Shape b) const {
    r.require(reach >= 0, "reach must not be negative");
    r.require(a == b && a[0] % 8 == 0, "a and b must be [C, W], where 8 divides C");
    return {2 * reach + 1, a[1]};
  }

  void cpu(Cpu ctx, In<float, 2> a, In<float, 2> b, Out<float, 2> y) const {
    const int64_t channels =
        fault == "first channels only" ? std::min<int64_t>(a.size(0), 8) : a.size(0);
    ctx.for_each(y, [=](int64_t shift, int64_t i) {
      const int64_t j = i + shift - reach;
      float sum = 0;
      for (int64_t c = 0; c < channels && j >= 0 && j < a.size(1); ++c) sum += a(c, i) * b(c, j);
      y(shift, i) = sum;
    });
  }
};
OPGRAFT_REGISTER(Correlation);
