// Runs kernels on memory that Python owns.
#include "core/kernel.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>

#include "core/error.h"
#include "python/module.h"

namespace opgraft::python {
namespace {

// From PyTorch's stable C interface.
using TorchRange = void (*)(int64_t begin, int64_t end, void* user);
using TorchParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, TorchRange,
                                     void* user);

TorchParallelFor torch_parallel_for = nullptr;

// PyTorch gives each thread a fixed range. Here the threads take tasks from a shared counter
// instead, so that one slow thread does not delay the whole loop.
void parallel_for_on_torch(void* /*pool*/, int64_t count, OpgraftTask task, void* user) {
  std::atomic<int64_t> next{0};
  auto drain = [&] {
    for (int64_t index = next++; index < count; index = next++) task(user, index);
  };
  const TorchRange range = [](int64_t, int64_t, void* erased) {
    (*static_cast<decltype(drain)*>(erased))();
  };
  if (torch_parallel_for(0, count, 1, range, &drain) != 0) fail("PyTorch's thread pool failed");
}

void use_torch_threads() {
  if (void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
    torch_parallel_for = reinterpret_cast<TorchParallelFor>(dlsym(torch, "torch_parallel_for"));
  }
}

// An input's address (used only for a size input), dtype, shape, and whether it is channels-last.
using InputDesc = std::optional<std::tuple<uintptr_t, int32_t, Extents, bool>>;

Plan plan_call(const Kernel& kernel, const std::vector<InputDesc>& inputs) {
  const OpgraftOp& op = kernel.node().op();
  Tensors tensors;
  tensors.reserve(inputs.size());
  for (const InputDesc& input : inputs) {
    if (!input) {
      tensors.push_back(omitted_tensor());
      continue;
    }
    const auto& [address, dtype, shape, channels_last] = *input;
    check_rank_limit(op, tensors.size(), shape.size());
    tensors.push_back(make_tensor(to_pointer(address), dtype, shape.data(), shape.size(),
                                  channels_last ? OPGRAFT_CHANNELS_LAST : OPGRAFT_CONTIGUOUS));
  }
  return make_plan(kernel.node(), std::move(tensors), kernel.device());
}

// A large allocation is newly mapped, and faulting it in as 4 KiB pages would take longer than most
// kernels do.
void advise_huge_pages(void* data, uintptr_t bytes) {
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 16 * kHugePage) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

// Takes the plan by value, because threads share the plan that Python caches.
void run(const Kernel& kernel, Plan plan, const std::vector<uintptr_t>& inputs,
         const std::vector<uintptr_t>& outputs, uintptr_t workspace, uintptr_t stream) {
  for (size_t i = 0; i < plan.inputs.size(); ++i) {
    plan.inputs[i].data = i < inputs.size() ? to_pointer(inputs[i]) : nullptr;
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    plan.outputs[i].data = to_pointer(outputs.at(i));
  }
  if (kernel.device() == OPGRAFT_DEVICE_CPU) {
    for (const OpgraftTensor& output : plan.outputs)
      advise_huge_pages(output.data, byte_size(output));
    advise_huge_pages(to_pointer(workspace), plan.workspace_size);
  }
  const nb::gil_scoped_release unlocked;
  kernel.run(plan, {to_pointer(workspace), to_pointer(stream), nullptr,
                    torch_parallel_for ? parallel_for_on_torch : nullptr});
}

}  // namespace

nb::tuple describe_output(const OpgraftTensor& tensor) {
  return nb::make_tuple(tensor.dtype, Extents(tensor.shape, tensor.shape + tensor.rank),
                        Extents(tensor.strides, tensor.strides + tensor.rank));
}

void bind_kernel(nb::module_& module) {
  module.def("use_torch_threads", use_torch_threads);

  nb::class_<Plan>(module, "Plan")
      .def_ro("workspace_size", &Plan::workspace_size)
      .def_prop_ro("outputs",
                   [](const Plan& self) {
                     nb::list outputs;
                     for (const OpgraftTensor& output : self.outputs)
                       outputs.append(describe_output(output));
                     return outputs;
                   })
      .def_prop_ro("counted", [](const Plan& self) {
        std::vector<std::pair<int, int>> pairs;
        for (int i = 0; i < self.tape->num_outputs; ++i) {
          if (const int counter = counter_of(*self.tape, i); counter >= 0)
            pairs.emplace_back(i, counter);
        }
        return pairs;
      });

  nb::class_<Kernel>(module, "Kernel")
      .def("__init__",
           [](Kernel* self, const OpgraftOp& op, const nb::dict& attributes, bool on_gpu) {
             new (self) Kernel(std::make_shared<Node>(op, to_values(op, attributes)),
                               on_gpu ? OPGRAFT_DEVICE_CUDA : OPGRAFT_DEVICE_CPU);
           })
      .def_prop_ro("holds_gpu_memory", &Kernel::holds_gpu_memory)
      .def("plan", plan_call)
      .def("run", run)
      .def("check_count", [](const Kernel& self, const Plan& plan, int output, int64_t count) {
        check_count(self.node().op(), plan, output, count);
      });
}

}  // namespace opgraft::python
