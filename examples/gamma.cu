// Gamma correction: an elementwise op with one attribute.
#include <opgraft/opgraft.h>

struct Gamma {
  float exponent = 2.2F;
  static constexpr auto schema =
      opgraft::op("demo::gamma").inputs("x").outputs("y").attr("exponent", &Gamma::exponent);

  OPGRAFT_HD float operator()(float x) const { return x < 0 ? 0 : powf(x, exponent); }
};
OPGRAFT_REGISTER(Gamma);
