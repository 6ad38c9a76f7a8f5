// Runs a context on guarded GPU memory, to see what it reads and writes.
#pragma once

#include "host/layer.h"

namespace opgraft::host {

// The inputs of one call.
struct Sample {
  std::vector<Extents> extents;
  std::vector<std::string> bytes;  // Of each input on the device.
};

// GPU memory between two margins that nothing may write to.
class GuardedBuffer {
 public:
  explicit GuardedBuffer(size_t size);

  char* data() const { return static_cast<char*>(buffer_.get()) + margin_; }
  void fill(uint8_t pattern, void* stream) const;

  struct Snapshot {
    std::string before, inside, after;
  };
  Snapshot read(void* stream) const;

 private:
  size_t size_;
  size_t margin_;
  cuda::Buffer buffer_;
};

struct Outcome {
  uint8_t pattern;                              // What the memory held beforehand.
  std::vector<OpgraftTensor> outputs;           // At their bounds.
  std::vector<GuardedBuffer::Snapshot> memory;  // Of each output, then of the workspace.
  std::vector<size_t> valid_bytes;  // Less than an output's size where its extent depends on data.
};

enum class Manner : uint8_t {
  plain,
  delayed,  // The inputs arrive late on the stream, so that work on another stream misses them.
  captured,
};

Outcome run_trial(Context& context, const Sample& sample, Manner manner = Manner::plain,
                  uint8_t pattern = 0xff);

// The first output in which the two differ by more than rounding, or -1.
int first_difference(const Outcome& a, const Outcome& b);

}  // namespace opgraft::host
