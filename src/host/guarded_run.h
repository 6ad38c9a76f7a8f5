// Runs a plugin on GPU buffers with guard regions, to detect what memory it reads and writes.
#pragma once

#include "host/layer.h"

namespace opgraft::host {

// The inputs of one call.
struct Sample {
  std::vector<Extents> extents;
  std::vector<std::string> bytes;  // The contents of each device input.
};

// GPU memory between two guard regions, which a correct plugin never writes to.
class GuardedBuffer {
 public:
  explicit GuardedBuffer(size_t size);

  char* data() const { return static_cast<char*>(buffer_.get()) + guard_size_; }
  void fill(uint8_t pattern, void* stream) const;

  struct Snapshot {
    std::string before, inside, after;
  };
  Snapshot read(void* stream) const;

 private:
  size_t size_;
  size_t guard_size_;
  cuda::Buffer buffer_;
};

struct RunResult {
  uint8_t pattern;                              // The byte that filled the memory before the run.
  std::vector<OpgraftTensor> outputs;           // Data-dependent extents are at their bounds.
  std::vector<GuardedBuffer::Snapshot> memory;  // Each output, and then the workspace.
  // The bytes of each output that hold results: fewer than its size if an extent depends on the
  // data.
  std::vector<size_t> valid_bytes;
};

enum class LaunchMode : uint8_t {
  normal,
  // The stream sleeps before it copies the inputs, so work on any other stream reads stale data.
  delayed,
  captured,  // Captured in a CUDA graph, and then replayed.
};

RunResult run_guarded(Context& context, const Sample& sample, LaunchMode mode = LaunchMode::normal,
                      uint8_t pattern = 0xff);

// The index of the first output that differs by more than rounding error, or -1.
int first_difference(const RunResult& a, const RunResult& b);

}  // namespace opgraft::host
