// Whether a plugin stays the same through copying and saving, and leaves nothing behind.
#include <malloc.h>

#include "host/checks.h"

namespace opgraft::host {
namespace {

constexpr auto kBuild = nv::TensorRTPhase::kBUILD;
constexpr auto kRuntime = nv::TensorRTPhase::kRUNTIME;

void compare_fields(const Fields& expected, const Fields& found, const char* whose) {
  for (size_t i = 0; i < std::max(expected.size(), found.size()); ++i) {
    if (i < expected.size() && i < found.size() && expected[i] == found[i]) continue;
    fail(whose, " saves the field ", quote((i < expected.size() ? expected : found)[i].name),
         " differently");
  }
}

void compare_results(const Subject& subject, const Original& original, const Plugin& other,
                     const char* whose) {
  if (!(other.identity() == original.plugin.identity())) fail(whose, " has another name");
  compare_fields(original.plugin.saved_fields(), other.saved_fields(), whose);
  if (!cuda::available()) return;
  Context expected = original.attach();
  Context found(other, original.blueprint);
  for (const Sample& sample : subject.samples) {
    const int output = first_difference(run_trial(expected, sample), run_trial(found, sample));
    if (output >= 0) fail(whose, " computes another output ", output);
  }
}

// For a plugin that can still be built.
void compare(const Subject& subject, const Original& original, const Plugin& other,
             const char* whose) {
  const Blueprint blueprint(other, subject.inputs);
  for (const Sample& sample : subject.samples) {
    const auto same = [](const nv::PluginTensorDesc& a, const nv::PluginTensorDesc& b) {
      return a.type == b.type &&
             std::equal(a.dims.d, a.dims.d + a.dims.nbDims, b.dims.d, b.dims.d + b.dims.nbDims);
    };
    const auto expected = original.blueprint->describe(sample.extents);
    const auto found = blueprint.describe(sample.extents);
    if (!std::equal(expected.begin(), expected.end(), found.begin(), found.end(), same)) {
      fail(whose, " declares other output shapes or types");
    }
  }
  compare_results(subject, original, other, whose);
}

void live_once(const Subject& subject, bool parent_first) {
  const Original original(subject);
  std::optional<Plugin> parent =
      subject.creator.create(original.plugin.clone().saved_fields(), kRuntime);
  // A stranger's plugin may rightly refuse to attach without a GPU.
  if (!cuda::available()) return;
  Context first(*parent, original.blueprint);
  Context second(*parent, original.blueprint);
  if (parent_first) parent.reset();
  if (const size_t left = first.close() + second.close()) {
    fail("attached plugins keep ", left,
         " allocations from the context's allocator after their deletion");
  }
}

std::array<int64_t, 2> memory_in_use() {
  const struct mallinfo2 heap = mallinfo2();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  if (cuda::available()) {
    cuda::current_context();
    cuda::call("cuMemGetInfo_v2", &free_bytes, &total_bytes);
  }
  return {int64_t(heap.uordblks + heap.hblkhd), int64_t(total_bytes - free_bytes)};
}

}  // namespace

Original::Original(const Subject& subject)
    : plugin(subject.creator.create_in_place(subject.fields, kBuild)),
      blueprint(std::make_shared<Blueprint>(plugin, subject.inputs)) {}

void check_build(const Subject& subject) {
  // From here on freed memory is overwritten, which exposes pointers into it.
  mallopt(M_PERTURB, 0x5a);
  const Original original(subject);
  const Identity id = original.plugin.identity();
  if (!(id == subject.creator.identity())) {
    fail("the plugin calls itself ", quote(id.name), " version ", quote(id.version),
         " in namespace ", quote(id.name_space),
         ", unlike its creator, so an engine would not find it again");
  }
}

void check_fields_copied(const Subject& subject) {
  compare(subject, Original(subject), subject.creator.create(subject.fields, kBuild),
          "once the fields given to createPlugin are freed, the plugin");
}

void check_clone(const Subject& subject) {
  const Plugin clone = subject.creator.create_in_place(subject.fields, kBuild).clone();
  compare(subject, Original(subject), clone, "a clone that outlives its original");
}

void check_serialization(const Subject& subject) {
  const Original original(subject);
  const Fields saved = original.plugin.saved_fields();
  compare_results(subject, original, subject.creator.create_in_place(saved, kRuntime),
                  "the plugin made from the saved fields");
}

// Caches and other programs on the GPU also move these numbers, but not upwards in every batch.
void check_leaks(const Subject& subject) {
  constexpr int kBatches = 4;
  constexpr int kRounds = 50;
  std::array<int64_t, 2> least_growth{INT64_MAX, INT64_MAX};
  for (int batch = 0; batch < kBatches; ++batch) {
    const std::array<int64_t, 2> before = memory_in_use();
    for (int round = 0; round < kRounds; ++round) live_once(subject, round % 2 == 0);
    const std::array<int64_t, 2> after = memory_in_use();
    for (const int kind : {0, 1})
      least_growth[kind] = std::min(least_growth[kind], after[kind] - before[kind]);
  }
  for (const int kind : {0, 1}) {
    if (least_growth[kind] >= 16 * kRounds) {
      fail("each round of create, clone, save, attach and delete leaks about ",
           least_growth[kind] / kRounds, " bytes of ", kind == 0 ? "host" : "GPU", " memory");
    }
  }
}

}  // namespace opgraft::host
