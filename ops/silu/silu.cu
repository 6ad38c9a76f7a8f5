#include <opgraft/opgraft.h>

namespace opgraft {

struct Silu {
  static constexpr auto schema =
      op("opgraft::silu").inputs("x").outputs("y").doc("x * sigmoid(x), as F.silu.");

  OPGRAFT_HD float operator()(float x) const { return x * sigmoid(x); }
};
OPGRAFT_REGISTER(Silu);

}  // namespace opgraft
