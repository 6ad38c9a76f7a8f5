// Damaged saved fields are refused, and never read out of bounds.
#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "core/error.h"
#include "host/plugin.h"
#include "support.h"
#include "tensorrt/saved_state.h"

using namespace opgraft;
using namespace opgraft::host;

namespace {

bool refuses(const Creator& creator, Field field, const std::string& bytes) {
  field.bytes = bytes;
  field.length = int32_t(bytes.size());
  try {
    creator.create({field}, nv::TensorRTPhase::kRUNTIME);
    return false;
  } catch (const Error&) {
    return true;
  }
}

// With a matching checksum, the damage reaches the parser behind it.
std::string resealed(std::string bytes) {
  constexpr size_t kChecksumAt = 16;
  const uint64_t sum = tensorrt::checksum(std::string_view(bytes).substr(kChecksumAt + sizeof sum));
  std::memcpy(&bytes[kChecksumAt], &sum, sizeof sum);
  return bytes;
}

void test_damage(const Creator& creator, const Fields& fields) {
  const Field saved = creator.create(fields, nv::TensorRTPhase::kBUILD).saved_fields().at(0);
  ASSERT_FALSE(refuses(creator, saved, saved.bytes));
  EXPECT_TRUE(refuses(creator, saved, saved.bytes + '\0'));
  EXPECT_THROW(creator.create({}, nv::TensorRTPhase::kRUNTIME), Error);
  for (size_t at = 0; at < saved.bytes.size(); ++at) {
    ASSERT_TRUE(refuses(creator, saved, saved.bytes.substr(0, at))) << "cut at byte " << at;
    for (const int bit : {0, 7}) {
      std::string altered = saved.bytes;
      altered[at] = char(altered[at] ^ 1 << bit);
      ASSERT_TRUE(refuses(creator, saved, altered)) << "bit " << bit << " of byte " << at;
    }
  }

  std::mt19937 random(saved.length);
  int refusals = 0;
  const int rounds = 2000 * fuzz_scale();
  for (int round = 0; round < rounds; ++round) {
    std::string altered = saved.bytes;
    for (int i = 0; i <= round % 3; ++i)
      altered[24 + random() % (altered.size() - 24)] = char(random());
    refusals += int{refuses(creator, saved, resealed(altered))};
  }
  EXPECT_GT(refusals, rounds / 2);
  EXPECT_LT(refusals, rounds);  // Some changes only give another valid value.
}

}  // namespace

TEST(SavedFields, DamagedListsAreRefused) {
  test_damage(find_creator(sample_ops_path(), "test::echo"),
              {Field::text("texts", R"(["a","bc"])"), Field::text("reals", "[0.1]")});
}

TEST(SavedFields, DamagedWeightsAreRefused) {
  test_damage(find_creator(sample_ops_path(), "test::lookup"),
              {Field::text("table", "[1,2,3,4,5,6,7,8]")});
}
