cmake_minimum_required(VERSION 3.22)

# The version stands in pyproject.toml alone.
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
project(bitwright VERSION ${version} LANGUAGES CXX)

option(BITWRIGHT_CLI "Build the bitwright executable" ON)
option(BITWRIGHT_MPI "Let the executable run under mpirun, if MPI is found" ON)
option(BITWRIGHT_PYTHON "Build the Python package, importable from python/ in the build folder" OFF)
option(BITWRIGHT_TESTS "Build the C++ tests and examples" OFF)
option(BITWRIGHT_BENCH "Build the programs that the benchmarks run" OFF)
option(BITWRIGHT_UNITY "Compile each folder as one unit: faster from scratch, slower after an edit" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD ${BITWRIGHT_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Only explicit FMAs are fused, so a value's bits do not depend on which loop the compiler put it in.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno
  "$<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>")  # it takes the sources of a unit for headers

include(cmake/Sanitizers.cmake)
include(cmake/Dependencies.cmake)
include(cmake/EmbedPlans.cmake)
embed_files(${PROJECT_SOURCE_DIR}/plans .toml ${PROJECT_BINARY_DIR}/generated/builtin_plans.inc)
embed_files(${PROJECT_SOURCE_DIR}/devices .toml ${PROJECT_BINARY_DIR}/generated/builtin_devices.inc)
embed_files(${PROJECT_SOURCE_DIR}/src/report/page "" ${PROJECT_BINARY_DIR}/generated/report_page.inc)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cc)
add_library(bitwright STATIC ${library_sources})
add_library(bitwright::bitwright ALIAS bitwright)
target_include_directories(bitwright PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
  PRIVATE src ${PROJECT_BINARY_DIR}/generated)
target_compile_features(bitwright PUBLIC cxx_std_20)
target_compile_definitions(bitwright PRIVATE BITWRIGHT_VERSION="${PROJECT_VERSION}")
foreach(name IN ITEMS fmt highway jpeg json minizip png protozero toml zlib)
  target_link_libraries(bitwright PRIVATE $<BUILD_INTERFACE:deps::${name}>)
endforeach()
target_link_libraries(bitwright PRIVATE Threads::Threads)

# At -O2 alone, GCC vectorizes only loops whose length it knows.
target_compile_options(bitwright PRIVATE -ftree-vectorize)

# Kernels set their own targets, and text.cc configures fmt, so those are compiled apart.
list(FILTER library_sources EXCLUDE REGEX "/src/kernels/|/src/base/text.cc$")
set_target_properties(bitwright PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS library_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()

if(BITWRIGHT_CLI)
  add_subdirectory(cli)
endif()

if(BITWRIGHT_PYTHON)
  add_subdirectory(python)
endif()

include(cmake/Install.cmake)

if(BITWRIGHT_TESTS)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cc)
  add_executable(bitwright_tests ${test_sources})
  target_include_directories(bitwright_tests PRIVATE src tests/cpp)
  target_compile_options(bitwright_tests PRIVATE -O1 -Wno-psabi)
  target_link_libraries(bitwright_tests PRIVATE bitwright deps::fmt GTest::gmock GTest::gtest_main)

  add_executable(classify examples/classify.cc)
  target_link_libraries(classify PRIVATE bitwright)

  add_subdirectory(tests/compat)

  add_executable(operator_table scripts/operator_table.cc)
  target_include_directories(operator_table PRIVATE src)
  target_link_libraries(operator_table PRIVATE bitwright deps::fmt)
endif()

if(BITWRIGHT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.cc)
if(BITWRIGHT_BENCH AND bench_sources)
  add_executable(bitwright_peaks ${bench_sources})
  target_include_directories(bitwright_peaks PRIVATE src)
  target_link_libraries(bitwright_peaks PRIVATE bitwright deps::fmt)

  add_executable(bitwright_costs bench/costs/main.cc)
  target_include_directories(bitwright_costs PRIVATE src)
  target_link_libraries(bitwright_costs PRIVATE bitwright deps::fmt)
endif()
