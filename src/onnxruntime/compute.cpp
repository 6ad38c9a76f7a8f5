// One call of a kernel under ONNX Runtime: reads the inputs, allocates the outputs and runs it.
#include "onnxruntime/compute.h"

#include <cstring>

namespace opgraft::ort {
namespace {

class Call {
 public:
  Call(Api api, const Kernel& kernel, KernelContext* context)
      : api_(api),
        kernel_(kernel),
        context_(context),
        allocator_(nullptr, api[kReleaseAllocator]) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    // Without stream-ordered scratch buffers, another run could reuse the freed memory while the
    // kernel is still queued, so wait for the kernel first.
    if (stream_ && !api_.has_scratch_buffer() && !temporaries_.empty()) {
      cuda::try_call("cuStreamSynchronize", stream_);
    }
    for (void* memory : temporaries_) api_[kReleaseStatus](api_[kFree](allocator_.get(), memory));
  }

  void run() {
    const OpgraftOp& op = kernel_.node().op();
    if (const auto count = api_.get<size_t>(kGetOutputCount, context_);
        count > size_t(op.num_outputs)) {
      fail_in(op, "has ", op.num_outputs, " outputs, got ", count);
    }
    Plan plan = make_plan(kernel_.node(), inputs(), kernel_.device());
    if (on_gpu()) stream_ = api_.get<void*>(kGetStream, context_);
    for (int i = 0; i < op.num_outputs; ++i) {
      if (counter_of(*plan.tape, i) >= 0 && stream_ && cuda::is_capturing(stream_)) {
        fail_in(op, "the size of ", op.outputs[i]->name, " depends on the data, so the host must ",
                "wait for it, which a CUDA graph cannot do: turn enable_cuda_graph off");
      }
      // An output with a data-dependent extent can be allocated only once that extent is known, so
      // the kernel writes it to a temporary buffer.
      OpgraftTensor& output = plan.outputs[i];
      if (counter_of(*plan.tape, i) < 0) output.data = output_data(i, output);
      if (!output.data) output.data = allocate_temporary(byte_size(output));
    }
    kernel_.run(plan, {allocate_temporary(plan.workspace_size), stream_, this, parallel_for});
    for (int i = 0; i < op.num_outputs; ++i) {
      if (counter_of(*plan.tape, i) >= 0) copy_counted_output(plan, i);
    }
  }

 private:
  bool on_gpu() const { return kernel_.device() == OPGRAFT_DEVICE_CUDA; }

  Tensors inputs() {
    Tensors tensors(api_.get<size_t>(kGetInputCount, context_), omitted_tensor());
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto* value = api_.get<const TensorValue*>(kGetInput, context_, i);
      if (!value) continue;
      if (!first_input_) first_input_ = value;
      try {
        tensors[i] = api_.tensor(value);
      } catch (const Error& error) {
        fail_in(kernel_.node().op(), input_argument(kernel_.node().op(), i).name, ": ",
                error.what());
      }
    }
    return tensors;
  }

  // Allocates an output. Returns null if the node does not use it.
  void* output_data(size_t index, const OpgraftTensor& tensor) const {
    auto* value =
        api_.get<TensorValue*>(kGetOutput, context_, index, tensor.shape, size_t(tensor.rank));
    if (!value) return nullptr;
    const OpgraftTensor given = api_.tensor(value);
    if (given.dtype != tensor.dtype) {
      const OpgraftOp& op = kernel_.node().op();
      fail_in(op, op.outputs[index]->name, " must be ", dtype_name(tensor.dtype), ", got ",
              dtype_name(given.dtype));
    }
    return given.data;
  }

  void* allocate_temporary(size_t bytes) {
    if (bytes == 0) return nullptr;
    const auto* memory_info = api_.get<const MemoryInfo*>(kGetMemoryInfo, first_input_);
    if (!allocator_) allocator_.reset(api_.get<Allocator*>(kGetAllocator, context_, memory_info));
    // A scratch buffer is stream-ordered, so it is safe to free while the kernel is still queued.
    void* memory = stream_ && api_.has_scratch_buffer()
                       ? api_.get<void*>(kGetScratchBuffer, context_, memory_info, bytes)
                       : api_.get<void*>(kAllocate, allocator_.get(), bytes);
    return temporaries_.emplace_back(memory);
  }

  void copy(void* to, const void* from, size_t bytes) const {
    if (!on_gpu()) {
      std::memcpy(to, from, bytes);
      return;
    }
    cuda::copy(to, from, bytes, stream_);
    cuda::synchronize(stream_);
  }

  // Reads the extent that the kernel wrote, allocates the real output and copies the result to it.
  void copy_counted_output(const Plan& plan, int index) const {
    OpgraftTensor counter = plan.outputs[counter_of(*plan.tape, index)];
    alignas(int64_t) std::array<char, sizeof(int64_t)> on_host{};
    copy(on_host.data(), counter.data, byte_size(counter));
    counter.data = on_host.data();
    OpgraftTensor output = plan.outputs[index];
    output.shape[0] = integer_at(counter, 0);
    check_count(kernel_.node().op(), plan, index, output.shape[0]);
    void* data = output_data(index, output);
    if (data && numel(output) > 0) copy(data, output.data, byte_size(output));
  }

  static void parallel_for(void* pool, int64_t count, OpgraftTask task, void* user) {
    const auto& self = *static_cast<const Call*>(pool);
    std::pair job{task, user};
    const auto run = [](void* erased, size_t index) {
      const auto& [function, argument] = *static_cast<decltype(job)*>(erased);
      function(argument, int64_t(index));
    };
    self.api_.call(kParallelFor, self.context_, +run, size_t(count), size_t{0}, &job);
  }

  Api api_;
  const Kernel& kernel_;
  KernelContext* context_;
  const TensorValue* first_input_ = nullptr;
  void* stream_ = nullptr;
  std::unique_ptr<Allocator, void (*)(Allocator*)> allocator_;
  std::vector<void*> temporaries_;
};

}  // namespace

void compute(Api api, const Kernel& kernel, KernelContext* context) {
  Call(api, kernel, context).run();
}

}  // namespace opgraft::ort
