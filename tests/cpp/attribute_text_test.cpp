// Whatever text a node holds, it is refused or read, and what is read survives being written.
#include "core/attribute_text.h"

#include <gtest/gtest.h>

#include <random>

#include "support.h"

using namespace opgraft;

namespace {

// Counts `text` in `read` if it parses.
template <class Parse>
void check_round_trip(const std::string& text, const Parse& parse, int& read) {
  const auto value = parse(text);
  if (!value) return;
  ++read;
  const std::string written = to_text(*value, true);
  const auto again = parse(written);
  ASSERT_TRUE(again) << written;
  ASSERT_EQ(again->size(), value->size()) << written;
  ASSERT_EQ(to_text(*again, true), written);
}

}  // namespace

TEST(AttributeText, MutatedTextIsRefusedOrRoundTrips) {
  const std::string seeds[] = {"[1,-9223372036854775808,30]", "[0.1,-inf,1e-320]",
                               R"(["a\"b","","\\"])", "7"};
  const std::string pieces[] = {"",
                                "[",
                                "]",
                                ",",
                                "\"",
                                "\\",
                                "-",
                                "+",
                                "e",
                                ".",
                                " ",
                                "nan",
                                "0x",
                                "\xff",
                                std::string(1, '\0'),
                                std::string(400, '9')};
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): repeatable on purpose.
  int read = 0;
  const int rounds = 5000 * fuzz_scale();
  for (int round = 0; round < rounds; ++round) {
    std::string text = seeds[random() % std::size(seeds)];
    for (int i = 0; i <= round % 3; ++i) {
      const size_t at = random() % (text.size() + 1);
      const size_t length = random() % 3;
      text.replace(at, length, pieces[random() % std::size(pieces)]);
    }
    check_round_trip(text, parse_integers, read);
    check_round_trip(text, parse_reals, read);
    check_round_trip(text, parse_texts, read);
    ASSERT_FALSE(HasFailure()) << "for the text " << text;
  }
  EXPECT_GT(read, rounds / 20);
  EXPECT_LT(read, rounds);
}
