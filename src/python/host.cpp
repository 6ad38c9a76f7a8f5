// Binds the plugin host, which drives TensorRT plugins without TensorRT.
#include <algorithm>

#include "host/layer.h"
#include "python/module.h"

namespace opgraft::python {
namespace {

using namespace opgraft::host;

void bind_plugins(nb::module_& module) {
  nb::class_<Field>(module, "Field")
      .def("__init__",
           [](Field* self, const std::string& name, int32_t type, int32_t length,
              const nb::bytes& data) {
             new (self) Field{name, nv::PluginFieldType(type), length, {data.c_str(), data.size()}};
           })
      .def_ro("name", &Field::name)
      .def_ro("length", &Field::length)
      .def_prop_ro("type", [](const Field& self) { return int32_t(self.type); })
      .def_prop_ro("data", [](const Field& self) {
        return nb::bytes(self.bytes.data(), self.bytes.size());
      });

  nb::class_<Plugin>(module, "Plugin").def_prop_ro("saved_fields", &Plugin::saved_fields);

  nb::class_<Creator>(module, "Creator")
      .def_prop_ro("identity",
                   [](const Creator& self) {
                     const Identity id = self.identity();
                     return std::tuple(id.name_space, id.name, id.version);
                   })
      .def_prop_ro("declared_fields", &Creator::declared_fields)
      .def("create",
           [](const Creator& self, const Fields& fields) {
             return self.create(fields, nv::TensorRTPhase::kBUILD);
           })
      .def("reload", [](const Creator& self, const Fields& fields) {
        return self.create(fields, nv::TensorRTPhase::kRUNTIME);
      });
  nb::enum_<Interface>(module, "Interface").value("v3", Interface::v3).value("v2", Interface::v2);
  module.def("load_creators", load_creators, nb::arg("path"), nb::arg("interface") = Interface::v3);
  module.def("find_creator", find_creator, nb::arg("path"), nb::arg("name"), nb::arg("version"),
             nb::arg("interface") = Interface::v3);
}

void enqueue(Context& context, const std::vector<uintptr_t>& inputs,
             const std::vector<uintptr_t>& outputs, uintptr_t workspace, uintptr_t stream) {
  std::vector<const void*> in(inputs.size());
  std::vector<void*> out(outputs.size());
  std::transform(inputs.begin(), inputs.end(), in.begin(), to_pointer);
  std::transform(outputs.begin(), outputs.end(), out.begin(), to_pointer);
  const nb::gil_scoped_release unlocked;
  context.enqueue(in, out, to_pointer(workspace), to_pointer(stream));
}

void bind_layers(nb::module_& module) {
  nb::class_<Input>(module, "HostInput")
      .def(nb::init<int32_t, Extents, Extents, Extents, bool, bool>());

  nb::class_<Context>(module, "Context")
      .def("reshape",
           [](Context& self, const std::vector<Extents>& extents) {
             nb::list outputs;
             for (const OpgraftTensor& output : self.reshape(extents))
               outputs.append(describe_output(output));
             return outputs;
           })
      .def("enqueue", enqueue);

  nb::class_<Layer>(module, "Layer")
      .def(nb::init<const Creator&, const Fields&, const std::vector<Input>&>())
      .def_prop_ro("saved_fields", &Layer::saved_fields, nb::rv_policy::copy)
      .def_prop_ro("tactics", [](const Layer& self) { return self.build_config().tactics(); })
      .def_prop_ro("workspace_size",
                   [](const Layer& self) { return self.build_config().workspace_size(); })
      .def("counter_of", [](const Layer& self, size_t output,
                            int axis) { return self.build_config().counter_of(output, axis); })
      .def("aliased_input", [](const Layer& self,
                               size_t output) { return self.build_config().aliased_input(output); })
      .def("attach", &Layer::attach, nb::keep_alive<0, 1>());
}

}  // namespace

void bind_host(nb::module_& module) {
  bind_plugins(module);
  bind_layers(module);
}

}  // namespace opgraft::python
