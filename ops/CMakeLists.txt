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

# The convolution has a faster tile for Hopper's own instructions. The driver prefers that code.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)90(-real)?(;|$)")
  set_source_files_properties(deform_conv2d/cuda.cu PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
endif()

opgraft_add_library(opgraft_ops ${sources})
install(TARGETS opgraft_ops LIBRARY DESTINATION opgraft/lib)
