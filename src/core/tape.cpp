// The validator and the interpreter of the shape tape.
#include "core/tape.h"

#include "core/error.h"

namespace opgraft {
namespace {

bool is_binary(const OpgraftStep& step) { return step.code <= OPGRAFT_CEIL_DIV; }

// Marks the steps that are, or are computed from, a step with one of these codes.
std::vector<bool> derived_from(const OpgraftTape& tape, int32_t code, int32_t other_code) {
  std::vector<bool> marked(tape.num_steps);
  for (int i = 0; i < tape.num_steps; ++i) {
    const OpgraftStep& step = tape.steps[i];
    const bool reads_a =
        is_binary(step) || step.code == OPGRAFT_SCALE || step.code == OPGRAFT_COUNTED;
    marked[i] = step.code == code || step.code == other_code || (reads_a && marked[step.a]) ||
                (is_binary(step) && marked[step.b]);
  }
  return marked;
}

bool can_count(const OpgraftOp& op, const OpgraftTape& tape, int output) {
  if (output < 0 || output >= op.num_outputs || tape.outputs[output].rank != 0) return false;
  const int32_t dtype = output_dtype(op, 0, output);
  return dtype == OPGRAFT_INT32 || dtype == OPGRAFT_INT64;
}

Range value_of(const OpgraftStep& step, const std::vector<Range>& values, const Operands& inputs,
               int32_t device) {
  switch (step.code) {
    case OPGRAFT_CONSTANT:
      return Range::exactly(step.value);
    case OPGRAFT_EXTENT:
    case OPGRAFT_SIZE_VALUE:
      return inputs[step.a].dims[step.b];
    case OPGRAFT_ELEMENT_SIZE:
      return inputs[step.a].dtype ? Range::exactly(dtype_size(inputs[step.a].dtype)) : Range{0, 8};
    case OPGRAFT_DEVICE:
      return device ? Range::exactly(device) : Range{OPGRAFT_DEVICE_CPU, OPGRAFT_DEVICE_CUDA};
    case OPGRAFT_SCALE:
      return scale(values[step.a], step.factor);
    case OPGRAFT_COUNTED:
      return values[step.a];
    default:
      return apply(step.code, values[step.a], values[step.b]);
  }
}

}  // namespace

void check_tape(const OpgraftOp& op, const OpgraftTape& tape, size_t num_inputs) {
  if (tape.num_outputs != op.num_outputs) {
    fail_in(op, "the shape rule must give ", op.num_outputs, " shapes, got ", tape.num_outputs);
  }
  for (int i = 0; i < tape.num_steps; ++i) {
    const OpgraftStep& step = tape.steps[i];
    if (step.code == OPGRAFT_ELEMENT_SIZE && size_t(step.a) >= num_inputs) {
      fail_in(op, "element_size must name an input, got ", step.a);
    }
    if (step.code == OPGRAFT_COUNTED && !can_count(op, tape, step.b)) {
      fail_in(op, "counted_by must name a 0-D int32 or int64 output, got output ", step.b);
    }
  }
  const std::vector<bool> workspace_only = derived_from(tape, OPGRAFT_ELEMENT_SIZE, OPGRAFT_DEVICE);
  const std::vector<bool> counted = derived_from(tape, OPGRAFT_COUNTED, OPGRAFT_COUNTED);
  for (int i = 0; i < op.num_outputs; ++i) {
    const OpgraftArgument& argument = *op.outputs[i];
    const OpgraftTapeShape& shape = tape.outputs[i];
    if (argument.rank != OPGRAFT_ANY_RANK && argument.rank != shape.rank) {
      fail_in(op, "the kernel's ", argument.name, " has rank ", argument.rank,
              ", but the shape rule gives rank ", shape.rank);
    }
    for (int axis = 0; axis < shape.rank; ++axis) {
      const int32_t step = shape.steps[axis];
      if (workspace_only[step]) {
        fail_in(op, "the shape of ", argument.name, " must not depend on a type or the device");
      }
      if (counted[step] && (axis > 0 || tape.steps[step].code != OPGRAFT_COUNTED)) {
        fail_in(op, "a counted extent must be the first of ", argument.name, ", unchanged");
      }
    }
  }
}

std::vector<Range> replay(const OpgraftTape& tape, const Operands& inputs, int32_t device,
                          const Operands& known_outputs) {
  std::vector<Range> values(tape.num_steps, Range{INT64_MIN, INT64_MAX});
  for (size_t i = 0; i < known_outputs.size(); ++i) {
    const OpgraftTapeShape& shape = tape.outputs[i];
    for (int axis = 0; axis < shape.rank; ++axis)
      values[shape.steps[axis]] = known_outputs[i].dims[axis];
  }
  for (int i = 0; i < tape.num_steps; ++i) {
    const Range computed = value_of(tape.steps[i], values, inputs, device);
    const Range intersection{std::max(computed.low, values[i].low),
                             std::min(computed.high, values[i].high)};
    const bool keeps_bound = tape.steps[i].code == OPGRAFT_COUNTED && computed.high != INT64_MAX;
    values[i] = keeps_bound || intersection.low > intersection.high ? computed : intersection;
  }
  return values;
}

int counter_of(const OpgraftTape& tape, int output) {
  const OpgraftTapeShape& shape = tape.outputs[output];
  if (shape.rank == 0) return -1;
  const OpgraftStep& first = tape.steps[shape.steps[0]];
  return first.code == OPGRAFT_COUNTED ? first.b : -1;
}

}  // namespace opgraft
