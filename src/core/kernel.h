// A node made ready to run on one device: the state of one context.
#pragma once

#include <deque>

#include "core/node.h"

namespace opgraft {

using Tensors = std::vector<OpgraftTensor>;

// One call, checked. The caller fills in the outputs' data.
struct Plan {
  int signature = 0;
  Tape tape;
  Tensors inputs;
  Tensors outputs;  // A counted extent is at its bound.
  size_t workspace_size = 0;
};

// The inputs that may be channels-last must all be so, or none. Size inputs lie on the host,
// unless `known_outputs` are given; then their data is null.
Plan make_plan(const Node& node, Tensors inputs, int32_t device,
               const Operands& known_outputs = {});

// Throws unless a count that the kernel wrote lies within the output's bound.
void check_count(const OpgraftOp& op, const Plan& plan, int output, int64_t count);

struct Services {
  void* workspace = nullptr;
  void* stream = nullptr;
  void* pool = nullptr;
  void (*parallel_for)(void* pool, int64_t count, OpgraftTask task, void* user) = nullptr;
  int32_t tactic = 0;
};

class Kernel {
 public:
  Kernel(std::shared_ptr<const Node> node, int32_t device);
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  const Node& node() const { return *node_; }
  int32_t device() const { return device_; }
  // Whether a captured CUDA graph may point into this object's memory.
  bool holds_gpu_memory() const { return holds_gpu_memory_; }

  // Several threads may run one kernel at once.
  void run(const Plan& plan, const Services& services) const;

 private:
  const void* upload(const void* bytes, size_t size);

  std::shared_ptr<const Node> node_;
  int32_t device_;
  bool holds_gpu_memory_ = false;
  std::deque<std::vector<char>> host_copies_;
  std::deque<cuda::Buffer> gpu_copies_;
  Instance instance_{nullptr, nullptr};  // Last, so that it goes before the memory that it uses.
};

}  // namespace opgraft
