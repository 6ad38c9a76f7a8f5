find_package(GTest CONFIG)
if(NOT GTest_FOUND)
  message(WARNING "No GoogleTest (Debian's libgtest-dev): the C++ tests are not built")
  return()
endif()

opgraft_add_library(sample_ops ../sample_ops.cu)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE opgraft_host GTest::gtest_main)
  add_dependencies(${name} sample_ops)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "OPGRAFT_SAMPLE_OPS=$<TARGET_FILE:sample_ops>")
endforeach()
