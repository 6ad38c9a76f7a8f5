// Checks the count, ranks, types and device of a call's inputs, and words the errors.
#include "core/signature.h"

#include <algorithm>

#include "core/error.h"

namespace opgraft {
namespace {

bool is_variadic(const OpgraftOp& op) {
  return op.inputs[op.num_inputs - 1]->flags & OPGRAFT_VARIADIC;
}

std::string input_name(const OpgraftOp& op, size_t index) {
  const OpgraftArgument& argument = input_argument(op, index);
  if (!(argument.flags & OPGRAFT_VARIADIC)) return argument.name;
  return concat(argument.name, "[", index + 1 - op.num_inputs, "]");
}

// Whether the signature matches the types of the first `count` inputs.
bool matches(const OpgraftOp& op, int signature, const Operands& inputs, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const bool is_unconstrained =
        inputs[i].is_omitted() || inputs[i].dtype == 0 || is_size_input(op, i);
    if (!is_unconstrained && inputs[i].dtype != input_dtype(op, signature, i)) return false;
  }
  return true;
}

// The types that input `index` may have, given those of the first `known` inputs.
std::vector<std::string> allowed_types(const OpgraftOp& op, const Operands& inputs, size_t known,
                                       size_t index) {
  std::vector<std::string> allowed;
  for (int signature = 0; signature < op.num_signatures; ++signature) {
    const std::string name = dtype_name(input_dtype(op, signature, index));
    if (matches(op, signature, inputs, known) &&
        std::count(allowed.begin(), allowed.end(), name) == 0) {
      allowed.push_back(name);
    }
  }
  return allowed;
}

// Reports the first input whose type no signature allows, given the types of the earlier inputs.
[[noreturn]] void fail_on_types(const OpgraftOp& op, const Operands& inputs) {
  size_t wrong = 0;
  while (!allowed_types(op, inputs, wrong + 1, wrong).empty()) ++wrong;
  const std::vector<std::string> allowed = allowed_types(op, inputs, wrong, wrong);

  std::string condition;  // It names the last input that ruled out some type.
  for (size_t i = 0; allowed_types(op, inputs, i, wrong).size() > allowed.size(); ++i) {
    condition = concat(" when ", input_name(op, i), " is ", dtype_name(inputs[i].dtype));
  }
  fail_in(op, input_name(op, wrong), " must be ", join(allowed, ", ", " or "), condition, ", got ",
          dtype_name(inputs[wrong].dtype));
}

}  // namespace

bool may_have_same_shape(const Operand& a, const Operand& b) {
  const auto overlap = [](Range x, Range y) { return x.low <= y.high && y.low <= x.high; };
  return a.rank == b.rank &&
         std::equal(a.dims.begin(), a.dims.begin() + a.rank, b.dims.begin(), overlap);
}

int argument_index(const OpgraftOp& op, size_t index) {
  return std::min(int(index), op.num_inputs - 1);
}

const OpgraftArgument& input_argument(const OpgraftOp& op, size_t index) {
  return *op.inputs[argument_index(op, index)];
}

bool is_size_input(const OpgraftOp& op, size_t index) {
  return input_argument(op, index).flags & OPGRAFT_SIZE_INPUT;
}

int count_size_inputs(const OpgraftOp& op) {
  int count = 0;
  for (int i = 0; i < op.num_inputs; ++i) count += int{is_size_input(op, i)};
  return count;
}

int32_t input_dtype(const OpgraftOp& op, int signature, size_t index) {
  return op.signatures[signature * (op.num_inputs + op.num_outputs) + argument_index(op, index)];
}

int32_t output_dtype(const OpgraftOp& op, int signature, size_t index) {
  return op.signatures[signature * (op.num_inputs + op.num_outputs) + op.num_inputs + int(index)];
}

void check_input_count(const OpgraftOp& op, size_t count) {
  if (count <= size_t(op.num_inputs) || is_variadic(op)) return;
  std::vector<std::string> names;
  names.reserve(op.num_inputs);
  for (int i = 0; i < op.num_inputs; ++i) names.emplace_back(op.inputs[i]->name);
  fail_in(op, "takes the inputs (", join(names), "), got ", count, " inputs");
}

void check_rank_limit(const OpgraftOp& op, size_t index, size_t rank) {
  if (rank <= OPGRAFT_MAX_RANK) return;
  fail_in(op, input_name(op, index),
          is_size_input(op, index) ? " must have at most 8 values" : " must have rank 8 or less",
          ", got ", rank);
}

void check_ranks(const OpgraftOp& op, const Operands& inputs) {
  std::vector<std::string> problems;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const OpgraftArgument& argument = input_argument(op, i);
    if (inputs[i].is_omitted()) {
      if (!(argument.flags & OPGRAFT_OPTIONAL))
        problems.push_back(input_name(op, i) + " must be given");
    } else if (!is_size_input(op, i) && argument.rank != OPGRAFT_ANY_RANK &&
               argument.rank != inputs[i].rank) {
      problems.push_back(concat(input_name(op, i), " must have rank ", argument.rank, ", got rank ",
                                inputs[i].rank, " ", describe_shape(inputs[i])));
    }
  }
  if (!problems.empty()) fail_in(op, join(problems, "; "));
}

int match_signature(const OpgraftOp& op, const Operands& inputs) {
  for (int signature = 0; signature < op.num_signatures; ++signature) {
    if (matches(op, signature, inputs, inputs.size())) return signature;
  }
  fail_on_types(op, inputs);
}

void check_device(const OpgraftOp& op, int32_t device) {
  if (op.devices & device) return;
  const bool wants_cuda = device == OPGRAFT_DEVICE_CUDA;
  fail_in(op, op.inputs[0]->name, " must be on ", wants_cuda ? "cpu" : "cuda", ", got ",
          device_name(device), ": the op has no ", device_name(device), " kernel",
          wants_cuda ? ", or its library was built without nvcc" : "");
}

std::string describe_shape(const Operand& operand) {
  std::vector<std::string> dims;
  dims.reserve(OPGRAFT_MAX_RANK);
  for (int axis = 0; axis < operand.rank; ++axis) dims.push_back(to_string(operand.dims[axis]));
  return concat("[", join(dims), "]");
}

std::string describe(const OpgraftOp& op, const Operands& inputs) {
  std::vector<std::string> parts;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_omitted())
      parts.push_back(input_name(op, i) + " " + describe_shape(inputs[i]));
  }
  return join(parts);
}

}  // namespace opgraft
