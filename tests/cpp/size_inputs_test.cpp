// A plugin that never saw getOutputShapes recovers the lengths of its size inputs from its outputs.
#include "tensorrt/size_inputs.h"

#include <gtest/gtest.h>

#include "core/library.h"
#include "host/plugin.h"
#include "support.h"
#include "tensorrt/saved_state.h"

using namespace opgraft;

namespace {

// It takes x and a size of length 2, and needs 8 bytes of workspace for each column of its output.
const OpgraftOp& tile() {
  const OpgraftLibrary& library = open_op_library(sample_ops_path());
  return **std::find_if(library.ops, library.ops + library.num_ops,
                        [](const OpgraftOp* op) { return std::string_view(op->name) == "tile"; });
}

host::Plugin new_plugin() {
  return host::find_creator(sample_ops_path(), "test::tile")
      .create({}, nvinfer1::TensorRTPhase::kBUILD);
}

nvinfer1::PluginTensorDesc matrix(int64_t rows, int64_t columns) {
  return {{2, {rows, columns}}, nvinfer1::DataType::kFLOAT, nvinfer1::TensorFormat::kLINEAR, 1.0F};
}

Operand operand(std::initializer_list<int64_t> extents) {
  Operand result{OPGRAFT_FLOAT32, 0};
  for (const int64_t extent : extents) result.dims[result.rank++] = Range::exactly(extent);
  return result;
}

}  // namespace

TEST(SizeInputs, LengthsAreFoundOnlyIfTheRuleGivesTheOutputs) {
  const Node node(tile(), {});
  const Operands inputs{operand({2, 3})};
  EXPECT_EQ(tensorrt::find_size_lengths(node, inputs, {operand({4, 9})}), Integers{2});
  EXPECT_EQ(tensorrt::find_size_lengths(node, inputs, {operand({4, 9, 1})}), Integers{});
}

TEST(SizeInputs, TheWorkspaceFollowsFromTheLargestOutput) {
  const nvinfer1::Dims x = matrix(2, 3).dims;
  const nvinfer1::Dims least = matrix(1, 1).dims;
  const nvinfer1::DynamicPluginTensorDesc in{matrix(2, 3), x, x, x};
  const nvinfer1::DynamicPluginTensorDesc out{matrix(-1, -1), least, matrix(4, 512).dims, least};
  EXPECT_EQ(new_plugin().builder().getWorkspaceSize(&in, 1, &out, 1), 512 * sizeof(int64_t));
}

TEST(SizeInputs, RecoveredLengthsAreSaved) {
  const host::Plugin plugin = new_plugin();
  const auto saved_lengths = [&] {
    return tensorrt::restore_state(tile(), plugin.saved_fields().at(0).bytes).size_lengths;
  };
  ASSERT_EQ(saved_lengths(), Integers{});
  const nvinfer1::PluginTensorDesc in = matrix(2, 3);
  const nvinfer1::PluginTensorDesc out = matrix(-1, 9);
  ASSERT_EQ(plugin.runtime().onShapeChange(&in, 1, &out, 1), 0) << host::take_log();
  EXPECT_EQ(saved_lengths(), Integers{2});
}
