// Binds the plugin checks, TensorRT's plugin registry, and GPU memory for callers without PyTorch.
#include "host/checks.h"

#include "core/library.h"
#include "python/module.h"
#include "tensorrt/runtime.h"

namespace opgraft::python {
namespace {

using namespace opgraft::host;
using PythonSample = std::pair<std::vector<Extents>, std::vector<nb::bytes>>;

void bind_checker(nb::module_& module) {
  nb::class_<Subject>(module, "Subject")
      .def("__init__",
           [](Subject* self, const Creator& creator, const Fields& fields,
              const std::vector<Input>& inputs, const std::vector<PythonSample>& samples) {
             new (self) Subject{creator, fields, inputs, {}};
             for (const auto& [extents, contents] : samples) {
               Sample& sample = self->samples.emplace_back(Sample{extents, {}});
               for (const nb::bytes& bytes : contents)
                 sample.bytes.emplace_back(bytes.c_str(), bytes.size());
             }
           })
      .def("try_building", [](const Subject& self) { const ReferencePlugin reference(self); })
      .def("check_build", check_build)
      .def("check_fields_copied", check_fields_copied)
      .def("check_clone", check_clone)
      .def("check_serialization", check_serialization)
      .def("check_leaks", check_leaks)
      .def("check_shape_rule", check_shape_rule)
      .def("check_output_bounds", check_output_bounds)
      .def("check_workspace_bounds", check_workspace_bounds)
      .def("check_outputs_written", check_outputs_written)
      .def("check_stream", check_stream)
      .def("check_capture", check_capture);
}

void bind_registry(nb::module_& module) {
  using tensorrt::Runtime;
  nb::class_<Runtime>(module, "TensorRT")
      .def("__init__",
           [](Runtime* self, const std::string& path) {
             open_shared_library(path);
             new (self) Runtime(path.c_str());
           })
      .def_prop_ro("version", &Runtime::version)
      .def("load_library", &Runtime::load_library)
      .def_prop_ro("creators", [](const Runtime& self) {
        std::vector<std::tuple<std::string, std::string, std::string>> names;
        for (void* creator : self.creators()) {
          if (const auto id = self.identify(creator))
            names.emplace_back(id->name_space, id->name, id->version);
        }
        return names;
      });
}

void bind_memory(nb::module_& module) {
  nb::class_<cuda::Buffer>(module, "GpuBuffer")
      .def(nb::init<size_t>())
      .def_prop_ro("address", [](const cuda::Buffer& self) {
        return reinterpret_cast<uintptr_t>(self.get());
      });
  nb::class_<cuda::Graph>(module, "CudaGraph")
      .def("__init__",
           [](cuda::Graph* self, uintptr_t stream, const nb::callable& work) {
             new (self) cuda::Graph(to_pointer(stream), [&] { work(); });
           })
      .def("launch",
           [](const cuda::Graph& self, uintptr_t stream) { self.launch(to_pointer(stream)); });
  module.def("gpu_copy", [](uintptr_t to, uintptr_t from, size_t bytes) {
    cuda::current_context();
    cuda::copy(to_pointer(to), to_pointer(from), bytes, nullptr);
    cuda::synchronize(nullptr);
  });
  module.def("gpu_copy_async", [](uintptr_t to, uintptr_t from, size_t bytes, uintptr_t stream) {
    cuda::current_context();
    cuda::copy(to_pointer(to), to_pointer(from), bytes, to_pointer(stream));
  });
  module.def("gpu_is_sound", [] {
    cuda::current_context();
    return cuda::try_call("cuCtxSynchronize") == 0;
  });
}

}  // namespace

void bind_checks(nb::module_& module) {
  bind_checker(module);
  bind_registry(module);
  bind_memory(module);
}

}  // namespace opgraft::python
