// Binds nodes and their type and shape inference.
#include "core/node.h"

#include "python/module.h"

namespace opgraft::python {
namespace {

using Dims = std::vector<std::optional<int64_t>>;
// An input's dtype and extents, or nullopt for an omitted input.
using InputDesc = std::optional<std::pair<int32_t, Dims>>;

Operands to_operands(const Node& node, const std::vector<InputDesc>& inputs) {
  Operands operands;
  for (const InputDesc& input : inputs) {
    Operand& operand = operands.emplace_back();
    if (!input) continue;
    const auto& [dtype, dims] = *input;
    check_rank_limit(node.op(), operands.size() - 1, dims.size());
    operand = {dtype, int32_t(dims.size())};
    for (size_t axis = 0; axis < dims.size(); ++axis) {
      if (const auto& dim = dims[axis]) operand.dims[axis] = Range::exactly(*dim);
    }
  }
  return node.complete(operands);
}

template <class Convert>
nb::dict map_fields(const Node& node, Convert convert) {
  nb::dict result;
  const std::vector<const OpgraftAttribute*> fields = fields_of(node.op());
  for (size_t i = 0; i < fields.size(); ++i)
    result[fields[i]->name] = convert(*fields[i], node.values()[i]);
  return result;
}

}  // namespace

void bind_node(nb::module_& module) {
  nb::class_<Inference>(module, "Inference")
      .def_ro("signature", &Inference::signature)
      .def_prop_ro(
          "steps",
          [](const Inference& self) {
            nb::list steps;
            for (int i = 0; i < self.tape->num_steps; ++i) {
              const OpgraftStep& step = self.tape->steps[i];
              steps.append(nb::make_tuple(step.code, step.a, step.b, step.value, step.factor));
            }
            return steps;
          })
      .def_prop_ro("outputs", [](const Inference& self) {
        nb::list outputs;
        for (size_t i = 0; i < self.outputs.size(); ++i) {
          const OpgraftTapeShape& shape = self.tape->outputs[i];
          Dims known(shape.rank);
          for (int axis = 0; axis < shape.rank; ++axis) known[axis] = self.known_extent(i, axis);
          outputs.append(nb::make_tuple(self.outputs[i].dtype,
                                        Extents(shape.steps, shape.steps + shape.rank), known));
        }
        return outputs;
      });

  nb::class_<Node>(module, "Node")
      .def("__init__",
           [](Node* self, const OpgraftOp& op, const nb::dict& attributes) {
             new (self) Node(op, to_values(op, attributes));
           })
      .def_prop_ro("values",
                   [](const Node& self) {
                     return map_fields(self, [](const OpgraftAttribute& field, const Value& value) {
                       return from_value(value, field.is_list != 0);
                     });
                   })
      .def_prop_ro("portable_values",
                   [](const Node& self) {
                     return map_fields(self, [](const OpgraftAttribute& field, const Value& value) {
                       const Value stored = portable(field, value);
                       return from_value(
                           stored, field.is_list != 0 && !std::holds_alternative<Texts>(stored));
                     });
                   })
      .def("infer",
           [](const Node& self, const std::vector<InputDesc>& inputs) {
             return self.infer(to_operands(self, inputs), 0);
           })
      .def("match_signature", [](const Node& self, const std::vector<InputDesc>& inputs) {
        return match_signature(self.op(), to_operands(self, inputs));
      });
}

}  // namespace opgraft::python
