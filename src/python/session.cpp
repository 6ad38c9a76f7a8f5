// Lets one ONNX Runtime session use ops from several libraries. Each library could register its own
// ops, but a session fails if two libraries register the same domain.
#include "onnxruntime/registration.h"
#include "python/module.h"

namespace opgraft::python {
namespace {

thread_local std::vector<const OpgraftOp*> chosen_ops;

}  // namespace

void bind_session(nb::module_& module) {
  module.def("choose_session_ops",
             [](std::vector<const OpgraftOp*> ops) { chosen_ops = std::move(ops); });
}

}  // namespace opgraft::python

// NOLINTNEXTLINE(readability-identifier-naming): named by ONNX Runtime.
extern "C" __attribute__((visibility("default"))) opgraft::ort::Status* RegisterCustomOps(
    opgraft::ort::SessionOptions* options, const opgraft::ort::ApiBase* base) {
  const auto& ops = opgraft::python::chosen_ops;
  return opgraft::ort::register_ops(options, base, ops.data(), ops.size());
}
