add_executable(host_grid_sample host_grid_sample.cpp)
target_link_libraries(host_grid_sample PRIVATE opgraft_host)

if(TENSORRT_PARSER_HEADER AND TENSORRT_LIBRARY AND TENSORRT_PARSER_LIBRARY)
  add_executable(engine_from_onnx engine_from_onnx.cpp)
  target_link_libraries(engine_from_onnx PRIVATE
    tensorrt_headers "${TENSORRT_LIBRARY}" "${TENSORRT_PARSER_LIBRARY}" CUDA::cudart
    ${CMAKE_DL_LIBS})
elseif(TENSORRT_PARSER_HEADER)
  message(STATUS "The SDK has no libraries, so engine_from_onnx is compiled but not linked")
  add_library(engine_from_onnx OBJECT engine_from_onnx.cpp)
  target_link_libraries(engine_from_onnx PRIVATE tensorrt_headers)
endif()
