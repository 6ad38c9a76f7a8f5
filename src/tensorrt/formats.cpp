// Decides which types and layouts a plugin accepts for its tensors.
#include "tensorrt/formats.h"

#include <algorithm>

namespace opgraft::tensorrt {
namespace {

bool is_narrow(int32_t dtype) {
  return dtype == OPGRAFT_FLOAT16 || dtype == OPGRAFT_BFLOAT16 || dtype == OPGRAFT_INT8;
}

// The signatures among which a weakly typed builder may choose. It never gets a wider type than the
// network declares. Where the network is all fp32, it may also have the signatures that narrow as
// few inputs as possible. That is the data: an op takes its coordinates in fp32 beside 16-bit data.
std::vector<int> permitted_signatures(const Node& node, const std::vector<int32_t>& declared) {
  const bool may_narrow = std::none_of(declared.begin(), declared.end(), [](int32_t dtype) {
    return dtype == OPGRAFT_FLOAT16 || dtype == OPGRAFT_BFLOAT16;
  });
  std::vector<std::pair<int, int>> reachable;  // A signature, and how many inputs it narrows.
  int fewest = INT32_MAX;
  for (int signature = 0; signature < node.op().num_signatures; ++signature) {
    int narrowed = 0;
    bool fits = true;
    for (size_t i = 0; i < declared.size() && fits; ++i) {
      const int32_t wanted = input_dtype(node.op(), signature, i);
      if (wanted == declared[i] || node.is_placeholder(i)) continue;
      fits = may_narrow && declared[i] == OPGRAFT_FLOAT32 && is_narrow(wanted);
      ++narrowed;
    }
    if (fits) reachable.emplace_back(signature, narrowed);
    if (fits && narrowed > 0) fewest = std::min(fewest, narrowed);
  }
  std::vector<int> permitted;
  for (const auto& [signature, narrowed] : reachable) {
    if (narrowed <= fewest) permitted.push_back(signature);
  }
  return permitted;
}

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

  // Whether the types up to `position` are those of the signature.
  bool has_types_of(int signature, int position) const {
    for (int i = 0; i <= position; ++i) {
      const int32_t wanted = i < num_inputs ? input_dtype(node.op(), signature, i)
                                            : output_dtype(node.op(), signature, i - num_inputs);
      if (!is_placeholder(i) && wanted != to_dtype(all[i].desc.type)) return false;
    }
    return true;
  }
};

}  // namespace

bool supports_format(const Node& node, const std::vector<int32_t>& declared, int position,
                     const nv::DynamicPluginTensorDesc* all, int num_inputs) {
  const Combination combination{node, all, num_inputs};
  const std::vector<int> permitted = permitted_signatures(node, declared);
  if (std::none_of(permitted.begin(), permitted.end(),
                   [&](int signature) { return combination.has_types_of(signature, position); })) {
    return false;
  }

  if (!combination.may_be_channels_last(position)) return combination.is_linear(position);
  for (int i = 0; i < position; ++i) {
    if (combination.may_be_channels_last(i) &&
        combination.is_linear(i) != combination.is_linear(position)) {
      return false;
    }
  }
  const nv::PluginTensorDesc& desc = all[position].desc;
  return combination.is_linear(position) ||
         desc.format == channels_last_format(desc.type, desc.dims);
}

}  // namespace opgraft::tensorrt
