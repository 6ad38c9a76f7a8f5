# Each folder is an op. Without nvcc, a .cu file is left out if the op has .cpp files for the CPU.
file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS */*.cu)
foreach(source IN LISTS cuda_sources)
  cmake_path(GET source PARENT_PATH folder)
  file(GLOB host_sources "${folder}/*.cpp")
  if(CMAKE_CUDA_COMPILER OR NOT host_sources)
    list(APPEND sources "${source}")
  endif()
endforeach()

# An op's optional build.json may ask for an architecture-specific variant of a CUDA target, as in
# {"architecture_variants": {"90": "90a"}}. CMake sets architectures per library, not per file, so
# the variant is compiled in addition to the plain target. The driver prefers the variant.
function(opgraft_apply_build_settings path)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
  file(READ "${path}" json)
  string(JSON type ERROR_VARIABLE error TYPE "${json}")
  if(NOT type STREQUAL "OBJECT")
    message(FATAL_ERROR "${path} must hold a JSON object")
  endif()
  string(JSON count ERROR_VARIABLE absent LENGTH "${json}" architecture_variants)
  if(absent OR count EQUAL 0)
    return()
  endif()

  cmake_path(GET path PARENT_PATH folder)
  file(GLOB op_cuda_sources "${folder}/*.cu")
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON architecture MEMBER "${json}" architecture_variants ${index})
    string(JSON variant GET "${json}" architecture_variants ${architecture})
    if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)${architecture}(-real)?(;|$)")
      set_property(SOURCE ${op_cuda_sources} APPEND PROPERTY COMPILE_OPTIONS
        "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_${variant},code=sm_${variant}>")
    endif()
  endforeach()
endfunction()

file(GLOB build_settings CONFIGURE_DEPENDS */build.json)
foreach(path IN LISTS build_settings)
  opgraft_apply_build_settings("${path}")
endforeach()

opgraft_add_library(opgraft_ops ${sources})
# The check for host code compiles each file twice, and `opgraft build --ops` makes it for these too.
target_compile_definitions(opgraft_ops PRIVATE OPGRAFT_NO_KERNEL_CHECK)
install(TARGETS opgraft_ops LIBRARY DESTINATION opgraft/lib)
