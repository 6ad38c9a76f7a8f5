// The types that a plugin lets a weakly typed builder choose, given those that the network
// declares.
#include <gtest/gtest.h>
#include <opgraft/opgraft.h>

#include <set>

#include "core/registry.h"
#include "host/plugin.h"
#include "tensorrt/creator.h"

using namespace opgraft;

namespace {

// Takes its coordinates in the data's type or in fp32, as grid_sample does.
struct Sample {
  using dtypes = FloatsWithCoordinates;
  static constexpr auto schema = op("test::sample").inputs("x", "grid").outputs("y");

  Shape shape(Rule&, Shape x, Shape) const { return x; }

  template <class T, class Coordinate>
  void cpu(Cpu, In<T>, In<Coordinate>, Out<T>) const {}
};

using Type = nvinfer1::DataType;
using Combination = std::array<Type, 3>;  // Of x, grid and y.
using Combinations = std::set<Combination>;
constexpr Type kFp32 = Type::kFLOAT;
constexpr Type kFp16 = Type::kHALF;
constexpr Type kBf16 = Type::kBF16;

bool accepts(const host::Plugin& plugin, const Combination& types) {
  std::array<nvinfer1::DynamicPluginTensorDesc, 3> all{};
  for (int position = 0; position < 3; ++position) {
    all[position].desc = {{1, {4}}, types[position], nvinfer1::TensorFormat::kLINEAR, 1.0F};
    if (!plugin.builder().supportsFormatCombination(position, all.data(), 2, 1)) return false;
  }
  return true;
}

// Asks a clone, as TensorRT's builder does.
Combinations accepted(Type x, Type grid) {
  tensorrt::Creator creator(*own_library().ops[0]);
  const host::Plugin plugin = host::Creator(creator).create({}, nvinfer1::TensorRTPhase::kBUILD);
  Combination declared{x, grid, kFp32};
  EXPECT_EQ(plugin.builder().getOutputDataTypes(&declared[2], 1, declared.data(), 2), 0);
  const host::Plugin clone = plugin.clone();

  Combinations found;
  constexpr std::array kOffered{kFp32, kFp16, kBf16, Type::kINT8, Type::kINT32};
  for (const Type first : kOffered) {
    for (const Type second : kOffered) {
      for (const Type third : kOffered) {
        if (accepts(clone, {first, second, third})) found.insert({first, second, third});
      }
    }
  }
  return found;
}

}  // namespace

OPGRAFT_REGISTER(Sample);

TEST(Formats, AnFp32NetworkMayNarrowTheDataButNotTheCoordinates) {
  const Combinations expected{{kFp32, kFp32, kFp32}, {kFp16, kFp32, kFp16}, {kBf16, kFp32, kBf16}};
  EXPECT_EQ(accepted(kFp32, kFp32), expected);
}

TEST(Formats, SixteenBitTypesAreNeverWidened) {
  for (const Type type : {kFp16, kBf16}) {
    EXPECT_EQ(accepted(type, type), (Combinations{{type, type, type}}));
  }
}

TEST(Formats, AMixedNetworkIsNotNarrowedFurther) {
  for (const Type type : {kFp16, kBf16}) {
    EXPECT_EQ(accepted(type, kFp32), (Combinations{{type, kFp32, type}}));
  }
}
