# For find_package(opgraft). It gives opgraft_add_library, and needs no Python.
cmake_path(SET opgraft_root NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../../..")
if(NOT TARGET opgraft::adapters)
  add_library(opgraft::headers INTERFACE IMPORTED)
  target_include_directories(opgraft::headers INTERFACE "${opgraft_root}/include")
  target_compile_features(opgraft::headers INTERFACE cxx_std_17)

  add_library(opgraft::adapters STATIC IMPORTED)
  set_target_properties(opgraft::adapters PROPERTIES
    IMPORTED_LOCATION "${opgraft_root}/lib/libopgraft_adapters.a"
    INTERFACE_LINK_LIBRARIES "opgraft::headers;${CMAKE_DL_LIBS}")
endif()
unset(opgraft_root)
include("${CMAKE_CURRENT_LIST_DIR}/OpLibrary.cmake")
