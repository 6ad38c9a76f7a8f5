// Reports the instruction set on which a library's CPU kernels dispatch.
#include <opgraft/opgraft.h>

using namespace opgraft;

struct InstructionSet {
  static constexpr auto schema = op("isa_probe::instruction_set").inputs("x").outputs("isa");

  Shape shape(Rule&, Shape) const { return {}; }

  void cpu(Cpu, In<float>, Out<int64_t, 0> isa) const { isa() = int64_t(best_isa()); }
};
OPGRAFT_REGISTER(InstructionSet);
