// An op with its attribute values. ONNX nodes, TensorRT plugins and PyTorch calls all use this.
#pragma once

#include <mutex>
#include <optional>

#include "core/attribute.h"
#include "core/cuda_driver.h"
#include "core/instance.h"
#include "core/tape.h"

namespace opgraft {

// The result of type and shape inference.
struct Inference {
  int signature = 0;
  Tape tape;
  std::vector<Range> values;  // One for each step of the tape.
  Operands outputs;

  Range workspace() const { return values[tape->workspace]; }
  std::optional<int64_t> known_extent(size_t output, int axis) const {
    const Range extent = outputs[output].dims[axis];
    const bool is_counted = axis == 0 && counter_of(*tape, int(output)) >= 0;
    return extent.is_exact() && !is_counted ? std::optional(extent.low) : std::nullopt;
  }
};

// Logically immutable, and safe to share between threads.
class Node {
 public:
  // Throws one error that lists every invalid attribute.
  Node(const OpgraftOp& op, const Values& given);

  const OpgraftOp& op() const { return *op_; }
  // One canonical value for each entry of fields_of(op).
  const std::vector<Value>& values() const { return values_; }
  // The tactic that the `tactic` attribute selects, or 0 if the runtime may choose.
  int32_t pinned_tactic() const;
  // Whether the input is listed in `omitted_inputs`: a dummy that keeps later inputs in position.
  bool is_placeholder(size_t input) const;

  // Marks placeholders as omitted, and appends omitted entries for missing trailing inputs.
  Operands complete(Operands inputs) const;
  // Takes the result of complete(). Throws if what is known of the inputs is already invalid.
  Inference infer(const Operands& inputs, int32_t device, const Operands& known_outputs = {}) const;

  // The address of an attribute's weights on the current GPU. They are uploaded once per CUDA
  // context, and shared by all kernels of this node.
  const void* weights_on_gpu(size_t attribute, const Blob& weights) const;

 private:
  Tape trace(const Operands& inputs) const;
  [[noreturn]] void fail_with_inputs(const std::string& expected, const Operands& inputs) const;

  const OpgraftOp* op_;
  std::vector<Value> values_;
  Instance tracer_;

  mutable std::mutex mutex_;
  mutable std::map<std::vector<int32_t>, Tape> tapes_;
  mutable std::map<std::pair<void*, size_t>, cuda::Buffer> uploads_;
};

}  // namespace opgraft
