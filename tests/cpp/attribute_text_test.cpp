// Whatever text a node holds, it is refused or read, and what is read survives being written.
#include "core/attribute_text.h"

#include <random>

#include "check.h"

using namespace opgraft;

namespace {

template <class Parse>
int round_trips(const std::string& text, const Parse& parse) {
  const auto value = parse(text);
  if (!value) return 0;
  const std::string written = to_text(*value, true);
  const auto again = parse(written);
  CHECK(again && again->size() == value->size() && to_text(*again, true) == written);
  return 1;
}

}  // namespace

int main(int argc, char** /*argv*/) {
  return run_test([&] {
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
    std::mt19937 random(argc);
    int read = 0;
    const int rounds = 5000 * fuzz_scale();
    for (int round = 0; round < rounds; ++round) {
      std::string text = seeds[random() % std::size(seeds)];
      for (int i = 0; i <= round % 3; ++i) {
        const size_t at = random() % (text.size() + 1);
        const size_t length = random() % 3;
        text.replace(at, length, pieces[random() % std::size(pieces)]);
      }
      read += round_trips(text, parse_integers) + round_trips(text, parse_reals) +
              round_trips(text, parse_texts);
    }
    CHECK(read > rounds / 20 && read < rounds);
  });
}
