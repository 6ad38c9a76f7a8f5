# A user's project: an op library against the installed package, and a program that links it.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)
find_package(opgraft 0.1 CONFIG REQUIRED)

opgraft_add_library(gamma ../../examples/gamma.cu)

foreach(order gamma_first tensorrt_first)
  add_executable(${order} main.cpp)
  target_compile_definitions(${order} PRIVATE GET_CREATOR_SLOT=${GET_CREATOR_SLOT})
  target_link_options(${order} PRIVATE -Wl,--as-needed)
endforeach()
target_link_libraries(gamma_first PRIVATE gamma "${TENSORRT_LIBRARY}")
target_link_libraries(tensorrt_first PRIVATE "${TENSORRT_LIBRARY}" gamma)
