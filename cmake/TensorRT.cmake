# The headers of the SDK in OPGRAFT_TENSORRT_SDK, and its libraries if it has them.
find_package(CUDAToolkit REQUIRED)
set(sdk HINTS "${OPGRAFT_TENSORRT_SDK}" PATH_SUFFIXES include lib
  "include/${CMAKE_LIBRARY_ARCHITECTURE}" "lib/${CMAKE_LIBRARY_ARCHITECTURE}" NO_DEFAULT_PATH)
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h ${sdk} REQUIRED)
find_file(TENSORRT_PARSER_HEADER NvOnnxParser.h ${sdk})
find_library(TENSORRT_LIBRARY nvinfer ${sdk})
find_library(TENSORRT_PARSER_LIBRARY nvonnxparser ${sdk})

add_library(tensorrt_headers INTERFACE)
target_include_directories(tensorrt_headers SYSTEM INTERFACE
  "${TENSORRT_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
