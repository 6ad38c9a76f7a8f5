// Plugins may be deleted in any order. The sanitizers report what dangles or leaks.
#include "check.h"
#include "host/plugin.h"

using namespace opgraft::host;

int main(int /*argc*/, char** argv) {
  return run_test([&] {
    const Creator creator = find_creator(argv[1], "test::lookup");
    for (int round = 0; round < 200; ++round) {
      Resources resources;
      std::vector<Plugin> family;
      family.push_back(
          creator.create({Field::text("table", "[1,2,3]")}, nv::TensorRTPhase::kBUILD));
      const Fields saved = family.back().saved_fields();
      family.push_back(family.back().clone());
      family.push_back(creator.create(saved, nv::TensorRTPhase::kRUNTIME));
      family.push_back(family[2].attach(resources));
      family.push_back(family[2].attach(resources));
      while (!family.empty()) {
        family.erase(family.begin() + ptrdiff_t(round % family.size()));
        for (const Plugin& plugin : family) CHECK(plugin.saved_fields() == saved);
      }
      CHECK(resources.live_allocations() == 0);
    }
  });
}
