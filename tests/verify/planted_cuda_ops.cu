// y = 2 * x on CUDA, by way of scratch memory. Each value of `fault` but "none" plants a mistake.
#include <opgraft/opgraft.h>

#include <string>

using namespace opgraft;

struct Twice {
  std::string fault = "none";
  static constexpr auto schema =
      op("planted_cuda::twice").inputs("x").outputs("y").attr("fault", &Twice::fault);
  using dtypes = Types<float>;

  Shape shape(Rule& r, Shape x) const {
    r.scratch<float>(x[0]);
    return x;
  }

  void cuda(Cuda ctx, In<float, 1> x, Out<float, 1> y) const {
    const int64_t n = x.numel();
    float* sums = ctx.scratch<float>(n);
    const bool clears = fault != "scratch not cleared", overruns = fault == "past the output";
    const bool overruns_scratch = fault == "past the scratch", spoils = fault == "into the input";
    ctx.for_each(n, [=] OPGRAFT_HD(int64_t i) {
      sums[i] = (clears ? 0 : sums[i]) + x[i];
      y[i] = sums[i] + x[i];
      if (overruns && i == 0) y[n] = 0;
      if (overruns_scratch && i == 0) sums[n] = 0;
      if (spoils) const_cast<float&>(x[i]) = 0;
    });
  }
};
OPGRAFT_REGISTER(Twice);
