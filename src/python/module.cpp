// The entry point of the extension module opgraft._core.
#include "python/module.h"

#include "core/cuda_driver.h"
#include "core/error.h"

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro.
NB_MODULE(_core, module) {
  using namespace opgraft::python;
  // PyTorch's dispatcher keeps kernels alive after the interpreter has shut down.
  nb::set_leak_warnings(false);
  const nb::exception<opgraft::Error> error(module, "Error", PyExc_RuntimeError);
  error.attr("__module__") = "opgraft";
  module.attr("VERSION") = OPGRAFT_VERSION;
  module.def("dtype_name", opgraft::dtype_name);
  module.def("cuda_available", opgraft::cuda::available);
  module.def("gpus", opgraft::cuda::gpus);
  bind_constants(module);
  bind_schema(module);
  bind_node(module);
  bind_kernel(module);
  bind_session(module);
  bind_host(module);
  bind_checks(module);
}
