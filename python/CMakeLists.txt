execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind is missing. Run:\n  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/bitwright)

file(GLOB module_sources CONFIGURE_DEPENDS src/*.cc)
# The stable ABI applies to wheels for Python 3.12 and later. nanobind's own sources cannot be one unit.
set(CMAKE_UNITY_BUILD OFF)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN bitwright ${module_sources})
target_link_libraries(_core PRIVATE bitwright)
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD ${BITWRIGHT_UNITY})

# nanobind's notice, and that of the hash map within it, which is the first comment of its header.
if(SKBUILD)
  file(GLOB nanobind_license ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
  configure_file(${nanobind_license} ${PROJECT_BINARY_DIR}/licenses/nanobind.txt COPYONLY)
  file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
  string(REGEX REPLACE "#ifndef.*" "" notice "${header}")
  file(WRITE ${PROJECT_BINARY_DIR}/licenses/robin-map.txt "${notice}")
endif()

# Links to the sources complete the package in the build folder, so that edits to them need no build.
file(MAKE_DIRECTORY ${package})
file(GLOB package_sources CONFIGURE_DEPENDS bitwright/*.py)
foreach(source IN LISTS package_sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()
