// Ops with a planted fault each, for the verifier to find.
#include <opgraft/opgraft.h>

#include <cstdlib>

using namespace opgraft;

// Meant to be x * x.
struct Slight {
  static constexpr auto schema = op("faulty::slight").inputs("x").outputs("y");

  OPGRAFT_HD float operator()(float x) const { return x * x * (x > 0.5F ? 1.002F : 1.0F); }
};
OPGRAFT_REGISTER(Slight);

// Meant to be a copy. One mode errs in fp16 from the eighth column on, and it can be made to crash.
struct Tail {
  enum class Mode : uint8_t { sound, wrong };
  Mode mode = Mode::sound;
  int64_t crash_at = -2;

  static constexpr auto schema = op("faulty::tail")
                                     .inputs("x")
                                     .outputs("y")
                                     .attr("mode", &Tail::mode, "sound", "wrong")
                                     .attr("crash_at", &Tail::crash_at);

  Shape shape(Rule& /*rule*/, Shape x) const { return x; }

  template <class T, class Ctx>
  static void run(Ctx ctx, const Tail& op, In<T, 2> x, Out<T, 2> y) {
    ctx.for_each(y, [=](int64_t row, int64_t column) {
      if (column == op.crash_at) std::abort();
      const bool errs = op.mode == Mode::wrong && std::is_same_v<T, half> && column >= 7;
      y(row, column) = errs ? 9.0F : float(x(row, column));
    });
  }
};
OPGRAFT_REGISTER(Tail);
