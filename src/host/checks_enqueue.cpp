// Checks that enqueue writes exactly the memory that it should, and uses the stream that it is
// given.
#include <algorithm>

#include "host/checks.h"

namespace opgraft::host {
namespace {

// Which elements of a buffer and of its guard regions were written.
struct WriteMask {
  std::vector<bool> before, inside, after;
};

size_t count(const std::vector<bool>& flags) {
  return std::count(flags.begin(), flags.end(), true);
}

// Takes two runs with different fill patterns, because a written value may equal one pattern.
WriteMask write_mask(const RunResult& a, const RunResult& b, size_t buffer) {
  const bool is_output = buffer < a.outputs.size();
  const size_t width = is_output ? std::max<int64_t>(dtype_size(a.outputs[buffer].dtype), 1) : 1;
  const auto written = [&](std::string GuardedBuffer::Snapshot::* part) {
    const std::string& first = a.memory[buffer].*part;
    const std::string& second = b.memory[buffer].*part;
    std::vector<bool> flags(first.size() / width);
    for (size_t at = 0; at < flags.size() * width; ++at) {
      if (uint8_t(first[at]) != a.pattern || uint8_t(second[at]) != b.pattern)
        flags[at / width] = true;
    }
    return flags;
  };
  using Snapshot = GuardedBuffer::Snapshot;
  WriteMask result{written(&Snapshot::before), written(&Snapshot::inside),
                   written(&Snapshot::after)};
  if (is_output) result.inside.resize(a.valid_bytes[buffer] / width);
  return result;
}

// For each tactic and sample, runs with two fill patterns and passes both results to `inspect`.
template <class Inspect>
void for_each_run(const Subject& subject, Inspect inspect) {
  const ReferencePlugin reference(subject);
  std::vector<int32_t> tactics = reference.build_config->tactics();
  tactics.insert(tactics.begin(), 0);
  for (const int32_t tactic : tactics) {
    Context context = reference.attach(tactic);
    for (const Sample& sample : subject.samples) {
      try {
        inspect(run_guarded(context, sample),
                run_guarded(context, sample, LaunchMode::normal, 0x5a));
      } catch (const Error& error) {
        fail(error.what(), tactic ? concat(" (with tactic ", tactic, ")") : "");
      }
    }
  }
}

template <class Inspect>
void for_each_output(const Subject& subject, Inspect inspect) {
  for_each_run(subject, [&](const RunResult& a, const RunResult& b) {
    for (size_t i = 0; i < a.outputs.size(); ++i) inspect(i, write_mask(a, b, i));
  });
}

void check_launch_mode(const Subject& subject, LaunchMode mode, const char* defect) {
  Context context = ReferencePlugin(subject).attach();
  const Sample& sample = subject.samples.back();
  const RunResult expected = run_guarded(context, sample);
  if (const int output = first_difference(expected, run_guarded(context, sample, mode));
      output >= 0) {
    fail("output ", output, defect);
  }
}

}  // namespace

// If enqueue writes one contiguous range that is shorter or longer than the output, it probably
// assumes a different shape than getOutputShapes declares.
void check_shape_rule(const Subject& subject) {
  for_each_output(subject, [](size_t output, const WriteMask& written) {
    std::vector<bool> all = written.inside;
    all.insert(all.end(), written.after.begin(), written.after.end());
    const size_t total = count(all);
    const bool is_contiguous =
        std::is_partitioned(all.begin(), all.end(), [](bool flag) { return flag; });
    if (is_contiguous && total > 0 && total != written.inside.size()) {
      fail("getOutputShapes gives output ", output, " ", written.inside.size(),
           " elements, but enqueue writes ", total);
    }
  });
}

void check_output_bounds(const Subject& subject) {
  for_each_output(subject, [](size_t output, const WriteMask& written) {
    if (count(written.before) + count(written.after) == 0) return;
    fail("enqueue writes ", count(written.before), " elements before output ", output, " and ",
         count(written.after), " after it");
  });
}

void check_workspace_bounds(const Subject& subject) {
  for_each_run(subject, [](const RunResult& a, const RunResult& b) {
    const WriteMask written = write_mask(a, b, a.outputs.size());
    if (const size_t outside = count(written.before) + count(written.after)) {
      fail("enqueue writes ", outside, " bytes outside its workspace of ", written.inside.size());
    }
  });
}

void check_outputs_written(const Subject& subject) {
  for_each_run(subject, [](const RunResult& a, const RunResult& b) {
    for (size_t i = 0; i < a.outputs.size(); ++i) {
      const std::vector<bool> written = write_mask(a, b, i).inside;
      if (const size_t missing = written.size() - count(written)) {
        fail("enqueue leaves ", missing, " of the ", written.size(), " elements of output ", i,
             " unwritten");
      }
    }
    if (const int output = first_difference(a, b); output >= 0) {
      fail("output ", output, " depends on what the outputs or the workspace held beforehand");
    }
  });
}

void check_stream(const Subject& subject) {
  check_launch_mode(subject, LaunchMode::delayed,
                    " does not wait for the given stream: enqueue works on another");
}

void check_capture(const Subject& subject) {
  check_launch_mode(subject, LaunchMode::captured,
                    " differs when enqueue is captured in a CUDA graph and replayed");
}

}  // namespace opgraft::host
