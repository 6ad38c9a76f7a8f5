// Plugins may be deleted in any order. The sanitizers report what dangles or leaks.
#include <gtest/gtest.h>

#include "host/plugin.h"
#include "support.h"

using namespace opgraft::host;

TEST(Lifetime, PluginsCanBeDeletedInAnyOrder) {
  const Creator creator = find_creator(sample_ops_path(), "test::lookup");
  for (int round = 0; round < 200; ++round) {
    Resources resources;
    std::vector<Plugin> family;
    family.push_back(creator.create({Field::text("table", "[1,2,3]")}, nv::TensorRTPhase::kBUILD));
    const Fields saved = family.back().saved_fields();
    family.push_back(family.back().clone());
    family.push_back(creator.create(saved, nv::TensorRTPhase::kRUNTIME));
    family.push_back(family[2].attach(resources));
    family.push_back(family[2].attach(resources));
    while (!family.empty()) {
      family.erase(family.begin() + ptrdiff_t(round % family.size()));
      for (const Plugin& plugin : family) ASSERT_EQ(plugin.saved_fields(), saved);
    }
    ASSERT_EQ(resources.live_allocations(), 0) << "in round " << round;
  }
}
