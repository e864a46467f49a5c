if(NOT BITWRIGHT_SANITIZE MATCHES address)
  message(FATAL_ERROR "BITWRIGHT_FUZZ needs -DBITWRIGHT_SANITIZE=address,undefined")
endif()

target_compile_options(bitwright PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table
  -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/uncounted.txt)

file(GLOB fuzz_sources CONFIGURE_DEPENDS *.cc)
add_executable(bitwright_fuzz ${fuzz_sources})
target_include_directories(bitwright_fuzz PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bitwright_fuzz PRIVATE bitwright deps::fmt deps::minizip deps::protozero)
# libFuzzer would put the C++ library ahead of a shared sanitizer runtime, which must come first.
target_link_options(bitwright_fuzz PRIVATE -fsanitize=fuzzer -static-libsan)
set_target_properties(bitwright_fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
