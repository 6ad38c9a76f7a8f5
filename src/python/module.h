// The parts of opgraft._core. python/opgraft/_core.pyi documents what they bind.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/attribute.h"
#include "core/tensor.h"

namespace opgraft::python {

namespace nb = nanobind;

void bind_constants(nb::module_& module);
void bind_schema(nb::module_& module);
void bind_node(nb::module_& module);
void bind_kernel(nb::module_& module);
void bind_session(nb::module_& module);
void bind_host(nb::module_& module);
void bind_checks(nb::module_& module);

Values to_values(const OpgraftOp& op, const nb::dict& attributes);
nb::object from_value(const Value& value, bool is_list);

// Returns the tuple (dtype, shape, strides).
nb::tuple describe_output(const OpgraftTensor& tensor);

// NOLINTNEXTLINE(performance-no-int-to-ptr): Python holds addresses as integers.
inline void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace opgraft::python
