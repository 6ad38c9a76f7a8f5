#include "tensorrt/formats.h"

namespace opgraft::tensorrt {
namespace {

struct Combination {
  const Node& node;
  const nv::DynamicPluginTensorDesc* all;
  int num_inputs;

  bool is_placeholder(int i) const { return i < num_inputs && node.is_placeholder(i); }
  bool is_linear(int i) const { return all[i].desc.format == nv::TensorFormat::kLINEAR; }

  bool may_be_channels_last(int i) const {
    const OpgraftOp& op = node.op();
    const OpgraftArgument& argument =
        i < num_inputs ? input_argument(op, i) : *op.outputs[i - num_inputs];
    return !is_placeholder(i) && (argument.layouts & OPGRAFT_CHANNELS_LAST);
  }

  // Whether a signature has `dtype` at `position`, and the given types before it.
  bool allows(int position, int32_t dtype) const {
    for (int signature = 0; signature < node.op().num_signatures; ++signature) {
      bool fits = true;
      for (int i = 0; i <= position && fits; ++i) {
        const int32_t wanted = i < num_inputs ? input_dtype(node.op(), signature, i)
                                              : output_dtype(node.op(), signature, i - num_inputs);
        fits = is_placeholder(i) || wanted == (i == position ? dtype : to_dtype(all[i].desc.type));
      }
      if (fits) return true;
    }
    return false;
  }
};

}  // namespace

bool supports_format(const Node& node, const std::vector<int32_t>& declared, int position,
                     const nv::DynamicPluginTensorDesc* all, int num_inputs) {
  const Combination combination{node, all, num_inputs};
  const nv::PluginTensorDesc& desc = all[position].desc;
  if (!combination.allows(position, to_dtype(desc.type))) return false;

  // A weakly typed build may narrow the data, but not coordinates that the op can keep in fp32.
  const bool was_fp32 =
      position > 0 && position < int(declared.size()) && declared[position] == OPGRAFT_FLOAT32;
  if (was_fp32 && desc.type != nv::DataType::kFLOAT &&
      combination.allows(position, OPGRAFT_FLOAT32)) {
    return false;
  }

  if (!combination.may_be_channels_last(position)) return combination.is_linear(position);
  for (int i = 0; i < position; ++i) {
    if (combination.may_be_channels_last(i) &&
        combination.is_linear(i) != combination.is_linear(position)) {
      return false;
    }
  }
  return combination.is_linear(position) ||
         desc.format == channels_last_format(desc.type, desc.dims);
}

}  // namespace opgraft::tensorrt
