// Runs an op's shape rule on the symbolic shapes of ONNX Runtime's shape inference.
#include "onnxruntime/shape_inference.h"

#include <atomic>

namespace opgraft::ort {
namespace {

// ONNX Runtime assumes that extents with the same name are equal, so a name must be unique across
// op libraries too. The counter's address ensures that.
std::string unique_name() {
  static std::atomic<uint64_t> counter{0};
  return concat("opgraft_", reinterpret_cast<uintptr_t>(&counter), "_", counter++);
}

struct Inputs {
  Operands operands;
  std::vector<std::vector<const char*>> names;
};

std::optional<Inputs> read_inputs(Api api, const Node& node, const InferContext* context) {
  Inputs inputs;
  const auto count = api.get<size_t>(kInferInputCount, context);
  inputs.operands.resize(count);
  inputs.names.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const auto* shape = api.get<const TypeAndShape*>(kInferInput, context, i);
    const int dtype = shape ? api.get<int>(kGetElementType, shape) : 0;
    if (dtype == 0 || node.is_placeholder(i)) continue;
    const Extents dims = api.extents(shape);
    const int32_t declared_rank = input_argument(node.op(), i).rank;
    Operand& operand = inputs.operands[i];
    if (is_size_input(node.op(), i)) {
      if (dims.size() != 1 || dims[0] < 0 || dims[0] > OPGRAFT_MAX_RANK) return std::nullopt;
      operand = {dtype, int32_t(dims[0])};
      continue;
    }
    // ONNX Runtime reports an unknown rank as 0.
    if ((dims.empty() && declared_rank == OPGRAFT_ANY_RANK) || dims.size() > OPGRAFT_MAX_RANK) {
      return std::nullopt;
    }
    operand = {dtype, dims.empty() ? declared_rank : int32_t(dims.size())};
    for (size_t axis = 0; axis < dims.size(); ++axis)
      operand.dims[axis] = Range::of_extent(dims[axis]);
    inputs.names[i].resize(OPGRAFT_MAX_RANK);
    api.call(kGetDimensionNames, shape, inputs.names[i].data(), dims.size());
  }
  inputs.operands = node.complete(inputs.operands);
  return inputs;
}

// If the input types are invalid, guesses the output types from the first input. The model then
// loads, and the kernel reports a more detailed error than ONNX Runtime would.
Inference infer_leniently(const Node& node, Operands inputs) {
  try {
    return node.infer(inputs, 0);
  } catch (const Error&) {
    const int32_t first = inputs[0].dtype;
    for (Operand& input : inputs) input.dtype = 0;
    Inference inference = node.infer(inputs, 0);
    for (Operand& output : inference.outputs) {
      if (output.dtype == input_dtype(node.op(), 0, 0)) output.dtype = first;
    }
    return inference;
  }
}

}  // namespace

void infer_shapes(Api api, const Node& node, const InferContext* context) {
  const std::optional<Inputs> inputs = read_inputs(api, node, context);
  if (!inputs) return;
  const Inference inference = infer_leniently(node, inputs->operands);
  const OpgraftTape& tape = *inference.tape;

  std::map<int32_t, std::string> step_names;
  const auto name_of = [&](int32_t index) {
    const OpgraftStep& step = tape.steps[index];
    const char* own = step.code == OPGRAFT_EXTENT ? inputs->names[step.a][step.b] : nullptr;
    return own && *own ? own : step_names.try_emplace(index, unique_name()).first->second.c_str();
  };

  for (size_t i = 0; i < inference.outputs.size(); ++i) {
    const Operand& output = inference.outputs[i];
    Extents dims;
    std::vector<const char*> names;
    for (int axis = 0; axis < output.rank; ++axis) {
      const std::optional<int64_t> known = inference.known_extent(i, axis);
      dims.push_back(known.value_or(-1));
      names.push_back(known ? "" : name_of(tape.outputs[i].steps[axis]));
    }
    const auto shape = api.own(kReleaseShape, api.get<TypeAndShape*>(kCreateShape));
    api.call(kSetElementType, shape.get(), output.dtype);
    api.call(kSetDimensions, shape.get(), dims.data(), dims.size());
    api.call(kSetDimensionNames, shape.get(), names.data(), names.size());
    api.call(kInferSetOutput, context, i, shape.get());
  }
}

}  // namespace opgraft::ort
