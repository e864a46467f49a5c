file(GLOB cli_sources CONFIGURE_DEPENDS *.cc)
add_executable(bitwright_cli ${cli_sources})
target_link_libraries(bitwright_cli PRIVATE bitwright deps::cli11 deps::fmt deps::json)
target_compile_definitions(bitwright_cli PRIVATE FMT_HEADER_ONLY)
# Nothing here is hot, and the parser's templates are slow to optimize.
target_compile_options(bitwright_cli PRIVATE -O0)
set_target_properties(bitwright_cli PROPERTIES OUTPUT_NAME bitwright RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# Only the executable knows MPI, and a wheel's must run where there is none.
if(BITWRIGHT_MPI AND NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_FOUND)
    target_link_libraries(bitwright_cli PRIVATE MPI::MPI_CXX)
    target_link_options(bitwright_cli PRIVATE LINKER:--as-needed)
    target_compile_definitions(bitwright_cli PRIVATE BITWRIGHT_MPI)
  endif()
endif()

# In a wheel, auditwheel would put a Python script in the place of an executable that needs bundled libraries.
if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  target_link_libraries(bitwright_cli PRIVATE :libjpeg.a :libpng.a)
  target_link_options(bitwright_cli PRIVATE LINKER:--as-needed)
endif()
