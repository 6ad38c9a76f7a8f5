// Checks that a plugin behaves the same after cloning and serialization, and that it does not leak.
#include <malloc.h>

#include "host/checks.h"

namespace opgraft::host {
namespace {

constexpr auto kBuild = nv::TensorRTPhase::kBUILD;
constexpr auto kRuntime = nv::TensorRTPhase::kRUNTIME;

void compare_fields(const Fields& expected, const Fields& found, const char* description) {
  for (size_t i = 0; i < std::max(expected.size(), found.size()); ++i) {
    if (i < expected.size() && i < found.size() && expected[i] == found[i]) continue;
    fail(description, " saves the field ", quote((i < expected.size() ? expected : found)[i].name),
         " differently");
  }
}

void compare_results(const Subject& subject, const ReferencePlugin& reference, const Plugin& other,
                     const char* description) {
  if (!(other.identity() == reference.plugin.identity()))
    fail(description, " has a different name");
  compare_fields(reference.plugin.saved_fields(), other.saved_fields(), description);
  if (!cuda::available()) return;
  Context expected = reference.attach();
  Context found(other, reference.build_config);
  for (const Sample& sample : subject.samples) {
    const int output = first_difference(run_guarded(expected, sample), run_guarded(found, sample));
    if (output >= 0) fail(description, " computes another output ", output);
  }
}

// Also compares the declared output shapes and types, so `other` must have the build capability.
void compare_build_and_results(const Subject& subject, const ReferencePlugin& reference,
                               const Plugin& other, const char* description) {
  const BuildConfig build_config(other, subject.inputs);
  for (const Sample& sample : subject.samples) {
    const auto same = [](const nv::PluginTensorDesc& a, const nv::PluginTensorDesc& b) {
      return a.type == b.type &&
             std::equal(a.dims.d, a.dims.d + a.dims.nbDims, b.dims.d, b.dims.d + b.dims.nbDims);
    };
    const auto expected = reference.build_config->tensor_descs(sample.extents);
    const auto found = build_config.tensor_descs(sample.extents);
    if (!std::equal(expected.begin(), expected.end(), found.begin(), found.end(), same)) {
      fail(description, " declares different output shapes or types");
    }
  }
  compare_results(subject, reference, other, description);
}

void run_lifecycle(const Subject& subject, bool parent_first) {
  const ReferencePlugin reference(subject);
  std::optional<Plugin> parent =
      subject.creator.create(reference.plugin.clone().saved_fields(), kRuntime);
  // A third-party plugin may legitimately fail to attach when there is no GPU.
  if (!cuda::available()) return;
  Context first(*parent, reference.build_config);
  Context second(*parent, reference.build_config);
  if (parent_first) parent.reset();
  if (const size_t left = first.close() + second.close()) {
    fail("attached plugins keep ", left,
         " allocations from the context's allocator after their deletion");
  }
}

// The bytes in use on the host's heap and on the GPU.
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

ReferencePlugin::ReferencePlugin(const Subject& subject)
    : plugin(subject.creator.create_in_place(subject.fields, kBuild)),
      build_config(std::make_shared<BuildConfig>(plugin, subject.inputs)) {}

void check_build(const Subject& subject) {
  // Make malloc overwrite freed memory from now on, which exposes dangling pointers.
  mallopt(M_PERTURB, 0x5a);
  const ReferencePlugin reference(subject);
  const Identity id = reference.plugin.identity();
  if (!(id == subject.creator.identity())) {
    fail("the plugin reports the name ", quote(id.name), " version ", quote(id.version),
         " in namespace ", quote(id.name_space),
         ", unlike its creator, so an engine would not find it again");
  }
}

void check_fields_copied(const Subject& subject) {
  compare_build_and_results(subject, ReferencePlugin(subject),
                            subject.creator.create(subject.fields, kBuild),
                            "once the fields given to createPlugin are freed, the plugin");
}

void check_clone(const Subject& subject) {
  const Plugin clone = subject.creator.create_in_place(subject.fields, kBuild).clone();
  compare_build_and_results(subject, ReferencePlugin(subject), clone,
                            "a clone that outlives its original");
}

void check_serialization(const Subject& subject) {
  const ReferencePlugin reference(subject);
  const Fields saved = reference.plugin.saved_fields();
  compare_results(subject, reference, subject.creator.create_in_place(saved, kRuntime),
                  "the plugin made from the saved fields");
}

// Caches and other programs on the GPU also change memory use, but they do not raise it in every
// batch, so the smallest growth of any batch is what counts as a leak.
void check_leaks(const Subject& subject) {
  constexpr int kBatches = 4;
  constexpr int kRounds = 50;
  std::array<int64_t, 2> min_growth{INT64_MAX, INT64_MAX};
  for (int batch = 0; batch < kBatches; ++batch) {
    const std::array<int64_t, 2> before = memory_in_use();
    for (int round = 0; round < kRounds; ++round) run_lifecycle(subject, round % 2 == 0);
    const std::array<int64_t, 2> after = memory_in_use();
    for (const int kind : {0, 1})
      min_growth[kind] = std::min(min_growth[kind], after[kind] - before[kind]);
  }
  for (const int kind : {0, 1}) {
    if (min_growth[kind] >= 16 * kRounds) {
      fail("each round of create, clone, save, attach and delete leaks about ",
           min_growth[kind] / kRounds, " bytes of ", kind == 0 ? "host" : "GPU", " memory");
    }
  }
}

}  // namespace opgraft::host
