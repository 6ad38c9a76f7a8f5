# None of this is a hot loop, and -O2 builds much faster.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_library(opgraft_headers INTERFACE)
add_library(opgraft::headers ALIAS opgraft_headers)
target_include_directories(opgraft_headers INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_compile_features(opgraft_headers INTERFACE cxx_std_17)

# The core and the adapters: all that an op library links beside its ops.
file(GLOB adapter_sources CONFIGURE_DEPENDS core/*.cpp onnxruntime/*.cpp tensorrt/*.cpp
  tensorrt/v2/*.cpp)
add_library(opgraft_adapters STATIC ${adapter_sources})
add_library(opgraft::adapters ALIAS opgraft_adapters)
target_include_directories(opgraft_adapters PRIVATE .)
target_compile_definitions(opgraft_adapters PUBLIC OPGRAFT_VERSION="${PROJECT_VERSION}")
target_compile_options(opgraft_adapters PRIVATE -ffunction-sections)
target_link_libraries(opgraft_adapters PUBLIC opgraft_headers ${CMAKE_DL_LIBS})
install(TARGETS opgraft_adapters ARCHIVE DESTINATION opgraft/lib)

if(OPGRAFT_TENSORRT_SDK)
  # The headers of TensorRT 8 lack IPluginV3, so the adapter cannot be compiled against them.
  file(STRINGS "${TENSORRT_INCLUDE_DIR}/NvInferVersion.h" is_tensorrt8 REGEX "NV_TENSORRT_MAJOR 8")
  if(is_tensorrt8)
    add_executable(compare_layouts tensorrt/sdk/compare_layouts8.cpp)
  else()
    target_link_libraries(opgraft_adapters PRIVATE tensorrt_headers)
    target_compile_definitions(opgraft_adapters PRIVATE OPGRAFT_TENSORRT_SDK)
    add_executable(compare_layouts tensorrt/sdk/compare_layouts.cpp)
  endif()
  target_include_directories(compare_layouts PRIVATE . "${PROJECT_SOURCE_DIR}/include")
  target_link_libraries(compare_layouts PRIVATE tensorrt_headers)
  add_custom_command(TARGET compare_layouts POST_BUILD COMMAND compare_layouts)
endif()

file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp)
add_library(opgraft_host STATIC ${host_sources})
target_include_directories(opgraft_host PUBLIC .)
target_link_libraries(opgraft_host PUBLIC opgraft_adapters)

if(OPGRAFT_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS python/*.cpp)
  nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${python_sources})
  target_link_libraries(_core PRIVATE opgraft_host)
  target_link_options(_core PRIVATE -Wl,--exclude-libs,ALL)
  install(TARGETS _core LIBRARY DESTINATION opgraft)
endif()
