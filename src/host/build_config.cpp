// Queries a plugin's build capability in the order that TensorRT's builder does.
#include "host/build_config.h"

#include <algorithm>
#include <cstring>

namespace opgraft::host {
namespace {

using Format = nv::TensorFormat;

bool is_within_profile(const Extents& extents, const Input& input) {
  if (extents.size() != input.min.size() || extents.size() != input.max.size()) return false;
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] < input.min[axis] || extents[axis] > input.max[axis]) return false;
  }
  return true;
}

std::string text_of(const Extents& extents) {
  std::vector<std::string> parts;
  for (const int64_t extent : extents) parts.push_back(std::to_string(extent));
  return concat("[", join(parts), "]");
}

void check_within_profile(const Extents& extents, const Input& input, size_t index) {
  if (!is_within_profile(extents, input) || extents.size() > OPGRAFT_MAX_RANK) {
    fail("input ", index, " must lie within the profile ", text_of(input.min), " to ",
         text_of(input.max), " and have at most 8 axes, got ", text_of(extents));
  }
}

nv::Dims evaluate(const nv::DimsExprs& shape, const std::vector<Extents>& extents,
                  ProfilePoint point) {
  nv::Dims dims{shape.nbDims, {}};
  for (int axis = 0; axis < shape.nbDims; ++axis)
    dims.d[axis] = as_expression(*shape.d[axis]).evaluate(extents, point);
  return dims;
}

}  // namespace

BuildConfig::BuildConfig(const Plugin& plugin, std::vector<Input> inputs)
    : inputs_(std::move(inputs)) {
  nv::IPluginV3OneBuild& builder = plugin.builder();
  for (size_t i = 0; i < inputs_.size(); ++i) check_within_profile(inputs_[i].opt, inputs_[i], i);
  const int32_t num_outputs = builder.getNbOutputs();
  expect(num_outputs > 0, "getNbOutputs");
  outputs_.resize(num_outputs);

  query_output_types(builder);
  query_output_shapes(builder);
  negotiate_formats(builder);
  const nv::DynamicPluginTensorDesc* in = descs_.data();
  const nv::DynamicPluginTensorDesc* out = in + num_device_inputs_;
  expect(builder.configurePlugin(in, num_device_inputs_, out, num_outputs) == 0, "configurePlugin");
  query_tactics(builder);
  workspace_size_ = builder.getWorkspaceSize(in, num_device_inputs_, out, num_outputs);

  aliases_.assign(num_outputs, -1);
  for (int i = 0; i < num_outputs && builder.getInterfaceInfo().major >= 2; ++i) {
    aliases_[i] = static_cast<nv::v_2_0::IPluginV3OneBuild&>(builder).getAliasedInput(i);
    expect(aliases_[i] >= -1 && aliases_[i] < num_device_inputs_, "getAliasedInput");
  }

  const std::vector<nv::PluginTensorDesc> typical = tensor_descs(extents_at(&Input::opt));
  expect(plugin.runtime().onShapeChange(typical.data(), num_device_inputs_,
                                        typical.data() + num_device_inputs_, num_outputs) == 0,
         "onShapeChange");
}

void BuildConfig::query_output_types(const nv::IPluginV3OneBuild& builder) {
  std::vector<nv::DataType> types;
  for (const Input& input : inputs_) {
    if (!input.is_size) types.push_back(tensorrt::to_data_type(input.dtype));
  }
  num_device_inputs_ = int(types.size());
  types.resize(types.size() + outputs_.size());
  expect(builder.getOutputDataTypes(types.data() + num_device_inputs_, int32_t(outputs_.size()),
                                    types.data(), num_device_inputs_) == 0,
         "getOutputDataTypes");
  for (const nv::DataType type : types)
    descs_.push_back({{{}, type, Format::kLINEAR, -1.0F}, {}, {}, {}});
}

void BuildConfig::query_output_shapes(nv::IPluginV3OneBuild& builder) {
  std::vector<nv::DimsExprs> sizes;
  for (int i = 0; i < int(inputs_.size()); ++i) {
    const Input& input = inputs_[i];
    nv::DimsExprs& shape = (input.is_size ? sizes : device_inputs_).emplace_back();
    shape.nbDims = int32_t(input.opt.size());
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      const bool is_fixed = input.min[axis] == input.max[axis];
      shape.d[axis] =
          is_fixed ? expressions_.constant(input.min[axis]) : expressions_.extent(i, axis);
    }
  }
  expect(builder.getOutputShapes(device_inputs_.data(), num_device_inputs_, sizes.data(),
                                 int32_t(sizes.size()), outputs_.data(), int32_t(outputs_.size()),
                                 expressions_) == 0,
         "getOutputShapes");

  for (int i = 0; i < int(descs_.size()); ++i) {
    const nv::DimsExprs& shape =
        i < num_device_inputs_ ? device_inputs_[i] : outputs_[i - num_device_inputs_];
    if (shape.nbDims < 0 || shape.nbDims > OPGRAFT_MAX_RANK ||
        std::count(shape.d, shape.d + shape.nbDims, nullptr) > 0) {
      fail("getOutputShapes leaves output ", i - num_device_inputs_, " without a valid shape");
    }
    nv::DynamicPluginTensorDesc& desc = descs_[i];
    desc.min = evaluate(shape, extents_at(&Input::min), ProfilePoint::min);
    desc.opt = evaluate(shape, extents_at(&Input::opt), ProfilePoint::opt);
    desc.desc.dims = desc.max = evaluate(shape, extents_at(&Input::max), ProfilePoint::max);
    for (int axis = 0; axis < shape.nbDims; ++axis) {
      if (!shape.d[axis]->isConstant()) desc.desc.dims.d[axis] = -1;
    }
  }
}

// Inputs keep the caller's layout. Outputs are contiguous if the plugin accepts that, and
// channels-last otherwise.
void BuildConfig::negotiate_formats(nv::IPluginV3OneBuild& builder) {
  std::vector<nv::DynamicPluginTensorDesc> offered(descs_.size());
  // A plugin must not read the entries after `position`, so fill them with garbage.
  std::memset(offered.data(), 0x7f, offered.size() * sizeof(offered[0]));
  const auto accepts = [&](int position, bool channels_last) {
    nv::PluginTensorDesc& desc = descs_[position].desc;
    desc.format =
        channels_last ? tensorrt::channels_last_format(desc.type, desc.dims) : Format::kLINEAR;
    offered[position] = descs_[position];
    return channels_last == (desc.format != Format::kLINEAR) &&
           builder.supportsFormatCombination(position, offered.data(), num_device_inputs_,
                                             int32_t(outputs_.size()));
  };
  int position = 0;
  for (const Input& input : inputs_) {
    if (input.is_size) continue;
    if (!accepts(position, input.channels_last)) {
      fail("supportsFormatCombination refuses input ", position, " as ",
           input.channels_last ? "channels-last " : "", dtype_name(input.dtype));
    }
    ++position;
  }
  for (; position < int(descs_.size()); ++position) {
    if (!accepts(position, false) && !accepts(position, true)) {
      fail("supportsFormatCombination refuses output ", position - num_device_inputs_);
    }
  }
}

void BuildConfig::query_tactics(nv::IPluginV3OneBuild& builder) {
  const int32_t count = builder.getNbTactics();
  expect(count >= 0, "getNbTactics");
  tactics_.resize(count);
  if (count > 0) expect(builder.getValidTactics(tactics_.data(), count) == 0, "getValidTactics");
  for (const int32_t tactic : tactics_) {
    if (tactic == 0 || std::count(tactics_.begin(), tactics_.end(), tactic) > 1) {
      fail("getValidTactics must give distinct tactics other than 0, got ", tactic);
    }
  }
}

std::vector<Extents> BuildConfig::extents_at(Extents Input::* point) const {
  std::vector<Extents> extents;
  extents.reserve(inputs_.size());
  for (const Input& input : inputs_) extents.push_back(input.*point);
  return extents;
}

std::vector<nv::PluginTensorDesc> BuildConfig::tensor_descs(
    const std::vector<Extents>& extents) const {
  if (extents.size() != inputs_.size())
    fail("the layer has ", inputs_.size(), " inputs, got ", extents.size());
  for (size_t i = 0; i < inputs_.size(); ++i) check_within_profile(extents[i], inputs_[i], i);
  std::vector<nv::PluginTensorDesc> descs;
  for (const auto* shapes : {&device_inputs_, &outputs_}) {
    for (const nv::DimsExprs& shape : *shapes) {
      descs.push_back(descs_[descs.size()].desc);
      descs.back().dims = evaluate(shape, extents, ProfilePoint::max);
    }
  }
  return descs;
}

}  // namespace opgraft::host
