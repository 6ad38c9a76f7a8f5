// Binds the constants of abi.h, so that Python code does not repeat their values.
#include "python/module.h"

namespace opgraft::python {
namespace {

// The enums of abi.h are anonymous, and nanobind needs a named type.
enum class TapeCode : uint8_t {};

}  // namespace

void bind_constants(nb::module_& module) {
  module.attr("ABI_VERSION") = int{OPGRAFT_ABI_VERSION};

  nb::dict dtypes;
  for (const DtypeInfo& info : kDtypes) dtypes[nb::int_(info.number)] = info.name;
  module.attr("DTYPES") = dtypes;

  nb::enum_<TapeCode>(module, "TapeCode", nb::is_arithmetic())
      .value("SUM", TapeCode{OPGRAFT_SUM})
      .value("PRODUCT", TapeCode{OPGRAFT_PRODUCT})
      .value("MAX", TapeCode{OPGRAFT_MAX})
      .value("MIN", TapeCode{OPGRAFT_MIN})
      .value("SUBTRACT", TapeCode{OPGRAFT_SUBTRACT})
      .value("EQUAL", TapeCode{OPGRAFT_EQUAL})
      .value("LESS", TapeCode{OPGRAFT_LESS})
      .value("FLOOR_DIV", TapeCode{OPGRAFT_FLOOR_DIV})
      .value("CEIL_DIV", TapeCode{OPGRAFT_CEIL_DIV})
      .value("CONSTANT", TapeCode{OPGRAFT_CONSTANT})
      .value("EXTENT", TapeCode{OPGRAFT_EXTENT})
      .value("SIZE_VALUE", TapeCode{OPGRAFT_SIZE_VALUE})
      .value("ELEMENT_SIZE", TapeCode{OPGRAFT_ELEMENT_SIZE})
      .value("DEVICE", TapeCode{OPGRAFT_DEVICE})
      .value("SCALE", TapeCode{OPGRAFT_SCALE})
      .value("COUNTED", TapeCode{OPGRAFT_COUNTED});
}

}  // namespace opgraft::python
