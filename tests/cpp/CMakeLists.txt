opgraft_add_library(sample_ops ../sample_ops.cu)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE opgraft_host)
  add_test(NAME ${name} COMMAND ${name} $<TARGET_FILE:sample_ops>)
endforeach()
