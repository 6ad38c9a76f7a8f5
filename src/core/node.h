// An op with its attribute values: what an ONNX node, a plugin and a PyTorch call have in common.
#pragma once

#include <mutex>
#include <optional>

#include "core/attribute.h"
#include "core/cuda_driver.h"
#include "core/instance.h"
#include "core/tape.h"

namespace opgraft {

// What follows from the inputs' types and shapes.
struct Inference {
  int signature = 0;
  Tape tape;
  std::vector<Range> values;  // Of the tape's steps.
  Operands outputs;

  Range workspace() const { return values[tape->workspace]; }
  std::optional<int64_t> known_extent(size_t output, int axis) const {
    const Range extent = outputs[output].dims[axis];
    const bool is_counted = axis == 0 && counter_of(*tape, int(output)) >= 0;
    return extent.is_exact() && !is_counted ? std::optional(extent.low) : std::nullopt;
  }
};

// Immutable to its users, who may share it between threads.
class Node {
 public:
  // Throws one error that lists every wrong attribute.
  Node(const OpgraftOp& op, const Values& given);

  const OpgraftOp& op() const { return *op_; }
  // Canonical, one for each of fields_of(op).
  const std::vector<Value>& values() const { return values_; }
  // The tactic that the attribute of that name asks for, or 0.
  int32_t pinned_tactic() const;
  // Whether this input is only there to keep the later ones in their places.
  bool is_placeholder(size_t input) const;

  // Drops placeholders and adds the trailing inputs that were left out.
  Operands complete(Operands inputs) const;
  // Takes complete inputs, and throws if they are wrong as far as they are known.
  Inference infer(const Operands& inputs, int32_t device, const Operands& known_outputs = {}) const;

  // The weights of an attribute on the current GPU. They go there once, for all contexts.
  const void* weights_on_gpu(size_t attribute, const Blob& weights) const;

 private:
  Tape trace(const Operands& inputs) const;
  [[noreturn]] void refuse(const std::string& expected, const Operands& inputs) const;

  const OpgraftOp* op_;
  std::vector<Value> values_;
  Instance tracer_;

  mutable std::mutex mutex_;
  mutable std::map<std::vector<int32_t>, Tape> tapes_;
  mutable std::map<std::pair<void*, size_t>, cuda::Buffer> uploads_;
};

}  // namespace opgraft
