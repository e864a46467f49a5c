# Part of the build with BITWRIGHT_TESTS, and also a project of its own, which uses an installed bitwright.
cmake_minimum_required(VERSION 3.22)
project(compat LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(bitwright 0.1 REQUIRED)
else()
  add_executable(store_externally EXCLUDE_FROM_ALL store_externally.cc)
  target_include_directories(store_externally PRIVATE ../../src)
  target_link_libraries(store_externally PRIVATE bitwright deps::fmt)
endif()

add_executable(surface_v1 v1/programs/surface.cc)
target_compile_options(surface_v1 PRIVATE -O0)
target_link_libraries(surface_v1 PRIVATE bitwright::bitwright)
