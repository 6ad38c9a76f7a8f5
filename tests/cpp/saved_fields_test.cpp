// Damaged saved fields are refused, and never read out of bounds.
#include <cstring>
#include <random>

#include "check.h"
#include "host/plugin.h"
#include "tensorrt/saved_state.h"

using namespace opgraft;
using namespace opgraft::host;

namespace {

bool refuses(const Creator& creator, Field field, const std::string& bytes) {
  field.bytes = bytes;
  field.length = int32_t(bytes.size());
  return is_refused([&] { creator.create({field}, nv::TensorRTPhase::kRUNTIME); });
}

// With a matching checksum, the damage reaches the parser behind it.
std::string resealed(std::string bytes) {
  constexpr size_t kChecksumAt = 16;
  const uint64_t sum = tensorrt::checksum(std::string_view(bytes).substr(kChecksumAt + sizeof sum));
  std::memcpy(&bytes[kChecksumAt], &sum, sizeof sum);
  return bytes;
}

void test(const Creator& creator, const Fields& fields) {
  const Field saved = creator.create(fields, nv::TensorRTPhase::kBUILD).saved_fields().at(0);
  CHECK(!refuses(creator, saved, saved.bytes));
  CHECK(refuses(creator, saved, saved.bytes + '\0'));
  CHECK(is_refused([&] { creator.create({}, nv::TensorRTPhase::kRUNTIME); }));
  for (size_t at = 0; at < saved.bytes.size(); ++at) {
    CHECK(refuses(creator, saved, saved.bytes.substr(0, at)));
    for (const int bit : {0, 7}) {
      std::string altered = saved.bytes;
      altered[at] = char(altered[at] ^ 1 << bit);
      CHECK(refuses(creator, saved, altered));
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
  CHECK(refusals > rounds / 2 && refusals < rounds);  // Some changes only give another valid value.
}

}  // namespace

int main(int /*argc*/, char** argv) {
  return run_test([&] {
    test(find_creator(argv[1], "test::echo"),
         {Field::text("texts", R"(["a","bc"])"), Field::text("reals", "[0.1]")});
    test(find_creator(argv[1], "test::lookup"), {Field::text("table", "[1,2,3,4,5,6,7,8]")});
  });
}
