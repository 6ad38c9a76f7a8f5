#include "onnxruntime/custom_op.h"

#include <algorithm>
#include <set>

#include "onnxruntime/attributes.h"
#include "onnxruntime/compute.h"
#include "onnxruntime/shape_inference.h"

namespace opgraft::ort {
namespace {

using Versions = std::vector<const OpgraftOp*>;
using Types = std::pair<std::vector<int>, std::vector<int>>;

struct BoundKernel {
  Api api;
  Kernel kernel;
};

const OpRow& row(const CustomOp* op) { return *static_cast<const OpRow*>(op); }

template <class Test>
bool any(const Versions& versions, Test test) {
  return std::any_of(versions.begin(), versions.end(), test);
}

bool has_flag(const CustomOp* self, size_t input, uint32_t flag) {
  return any(row(self).versions, [&](auto* op) { return input_argument(*op, input).flags & flag; });
}

// Every argument is optional here, so that the kernel is the one to report what is missing.
CustomOp callbacks() {
  CustomOp op{};
  op.version = kApiVersion;
  op.name = [](const CustomOp* self) { return row(self).versions.front()->name; };
  op.provider = [](const CustomOp* self) {
    return row(self).device == OPGRAFT_DEVICE_CUDA ? "CUDAExecutionProvider"
                                                   : "CPUExecutionProvider";
  };
  op.input_count = [](const CustomOp* self) { return row(self).input_types.size(); };
  op.input_type = [](const CustomOp* self, size_t i) { return row(self).input_types[i]; };
  op.output_count = [](const CustomOp* self) { return row(self).output_types.size(); };
  op.output_type = [](const CustomOp* self, size_t i) { return row(self).output_types[i]; };
  op.input_characteristic = [](const CustomOp* self, size_t i) {
    const bool is_last = i + 1 == row(self).input_types.size();
    return is_last && has_flag(self, i, OPGRAFT_VARIADIC) ? kVariadic : kOptional;
  };
  op.output_characteristic = [](const CustomOp*, size_t) { return kOptional; };
  op.input_memory = [](const CustomOp* self, size_t i) {
    const bool on_gpu = row(self).device == OPGRAFT_DEVICE_CUDA;
    return on_gpu && has_flag(self, i, OPGRAFT_SIZE_INPUT) ? kHostInput : kDefaultMemory;
  };
  op.variadic_input_minimum = op.variadic_inputs_alike = [](const CustomOp*) { return 1; };
  op.variadic_output_minimum = op.variadic_outputs_alike = op.variadic_inputs_alike;

  op.create_kernel = [](const CustomOp* self, const void*, const KernelInfo* info, void** kernel) {
    const OpRow& me = row(self);
    return me.api.status_of([&] {
      *kernel =
          new BoundKernel{me.api, {read_node(me.versions, attributes_of(me.api, info)), me.device}};
    });
  };
  op.compute = [](void* kernel, KernelContext* context) {
    const auto& bound = *static_cast<const BoundKernel*>(kernel);
    return bound.api.status_of([&] { compute(bound.api, bound.kernel, context); });
  };
  op.destroy_kernel = [](void* kernel) { delete static_cast<BoundKernel*>(kernel); };
  op.infer_shapes = [](const CustomOp* self, InferContext* context) -> Status* {
    const OpRow& me = row(self);
    detail::guarded([&] {
      infer_shapes(me.api, *read_node(me.versions, attributes_of(me.api, context)), context);
    });
    return nullptr;
  };
  return op;
}

// A last row takes any types, so that a wrong one reaches the kernel and gets a full error. ONNX
// Runtime refuses rows that overlap, so an extra output, which no node has, sets that row apart.
std::vector<Types> type_rows(const Versions& versions) {
  size_t num_inputs = 0;
  size_t num_outputs = 0;
  for (const OpgraftOp* op : versions) {
    num_inputs = std::max<size_t>(num_inputs, op->num_inputs);
    num_outputs = std::max<size_t>(num_outputs, op->num_outputs);
  }
  std::set<Types> typed;
  for (const OpgraftOp* op : versions) {
    for (int signature = 0; signature < op->num_signatures; ++signature) {
      Types types{{}, std::vector<int>(num_outputs + 1, OPGRAFT_FLOAT32)};
      for (size_t i = 0; i < num_inputs; ++i) types.first.push_back(input_dtype(*op, signature, i));
      for (int i = 0; i < op->num_outputs; ++i) types.second[i] = output_dtype(*op, signature, i);
      typed.insert(types);
    }
  }
  std::vector<Types> rows(typed.begin(), typed.end());
  Types& anything = rows.emplace_back(std::vector<int>(num_inputs, kAnyType),
                                      std::vector<int>(num_outputs, kAnyType));
  anything.second.push_back(OPGRAFT_INT64);
  return rows;
}

}  // namespace

void add_rows(Api api, const Versions& versions, bool survives_gaps, std::deque<OpRow>& rows) {
  CustomOp common = callbacks();
  const auto may_have_gap = [](auto* op) {
    return fields_of(*op).size() > size_t(op->num_attributes);
  };
  if (!survives_gaps && any(versions, may_have_gap)) common.infer_shapes = nullptr;

  // The CPU provider always gets rows, so that a CUDA-only op says why it cannot run.
  std::vector<int32_t> devices{OPGRAFT_DEVICE_CPU};
  if (any(versions, [](auto* op) { return op->devices & OPGRAFT_DEVICE_CUDA; })) {
    devices.push_back(OPGRAFT_DEVICE_CUDA);
  }
  for (const int32_t device : devices) {
    for (const auto& [inputs, outputs] : type_rows(versions)) {
      rows.push_back({common, api, versions, device, inputs, outputs});
    }
  }
}

}  // namespace opgraft::ort
