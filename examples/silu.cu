// SiLU, x * sigmoid(x): the smallest complete op.
#include <opgraft/opgraft.h>

struct SiLU {
  static constexpr auto schema = opgraft::op("SiLU").inputs("x").outputs("y");

  OPGRAFT_HD float operator()(float x) const { return x * opgraft::sigmoid(x); }
};
OPGRAFT_REGISTER(SiLU);
