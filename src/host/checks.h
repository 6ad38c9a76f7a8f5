// The checks of `opgraft check`. A broken plugin may crash them, so run them in a child process.
#pragma once

#include "host/guarded_run.h"

namespace opgraft::host {

// The plugin under test, with the fields and inputs to test it on.
struct Subject {
  Creator creator;
  Fields fields;
  std::vector<Input> inputs;
  std::vector<Sample> samples;  // Within the profile that `inputs` give.
};

// The baseline that the checks compare with: a built plugin that was never cloned or deserialized,
// and whose fields stay alive.
struct ReferencePlugin {
  explicit ReferencePlugin(const Subject& subject);

  Context attach(int32_t tactic = 0) const { return {plugin, build_config, tactic}; }

  Plugin plugin;
  std::shared_ptr<const BuildConfig> build_config;
};

// Each throws an Error that describes the defect. These use a GPU if there is one.
void check_build(const Subject& subject);
void check_fields_copied(const Subject& subject);
void check_clone(const Subject& subject);
void check_serialization(const Subject& subject);
void check_leaks(const Subject& subject);

// These need a GPU.
void check_shape_rule(const Subject& subject);
void check_output_bounds(const Subject& subject);
void check_workspace_bounds(const Subject& subject);
void check_outputs_written(const Subject& subject);
void check_stream(const Subject& subject);
void check_capture(const Subject& subject);

}  // namespace opgraft::host
