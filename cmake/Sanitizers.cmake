# Builds everything under the sanitizers that BITWRIGHT_SANITIZE names. scripts/sanitize.sh runs the tests so.

option(BITWRIGHT_FUZZ "Build the fuzzer that scripts/fuzz.sh runs; it needs BITWRIGHT_SANITIZE" OFF)
set(BITWRIGHT_SANITIZE "" CACHE STRING "Sanitizers to build with, using Clang: address,undefined or thread")

if(BITWRIGHT_SANITIZE)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    message(FATAL_ERROR "BITWRIGHT_SANITIZE needs Clang; set CMAKE_CXX_COMPILER to clang++-19")
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -fno-omit-frame-pointer -DNDEBUG")
  # The checks of vptr and function compare types by address, which hidden symbols defeat. Those on every use
  # of a pointer double the time to compile, and the address sanitizer sees the accesses that do harm.
  add_compile_options(-fsanitize=${BITWRIGHT_SANITIZE} -Wno-pass-failed -Wno-deprecated-declarations
    -fno-sanitize=vptr,function,null,alignment,object-size,pointer-overflow)
  add_compile_definitions(BITWRIGHT_SANITIZE _GLIBCXX_ASSERTIONS)

  # Python must preload the runtime, and the executables that it starts inherit that, so all share one.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir
    OUTPUT_VARIABLE clang_resources OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_link_options(-fsanitize=${BITWRIGHT_SANITIZE} -shared-libsan LINKER:-rpath,${clang_resources}/lib/linux)
endif()
