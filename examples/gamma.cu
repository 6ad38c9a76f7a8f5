#include <opgraft/opgraft.h>

struct Gamma {
  float exponent = 2.2F;
  static constexpr auto schema =
      opgraft::op("demo::gamma").inputs("x").outputs("y").attr("exponent", &Gamma::exponent);

  OPGRAFT_HD float operator()(float x) const { return powf(fmaxf(x, 0), exponent); }
};
OPGRAFT_REGISTER(Gamma);
