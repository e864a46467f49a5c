# Finds everything that the chosen targets need, and reports all that is missing at once.
# Nothing is downloaded. scripts/packages.txt lists the same Debian packages.

set(missing_packages "")

# Makes `header` available through the target deps::<name>.
# LIBRARY is linked too; libraries that are used as headers alone give none.
# The package's licence notice, if the system has it, goes to licenses/ in the build folder.
function(find_dependency_files name package header)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "LIBRARY")
  find_path(${name}_HEADERS ${header})
  if(arg_LIBRARY)
    find_library(${name}_BINARY NAMES ${arg_LIBRARY})
  endif()
  if(NOT ${name}_HEADERS OR (arg_LIBRARY AND NOT ${name}_BINARY))
    set(missing_packages ${missing_packages} ${package} PARENT_SCOPE)
    return()
  endif()
  add_library(deps::${name} INTERFACE IMPORTED)
  target_include_directories(deps::${name} INTERFACE ${${name}_HEADERS})
  target_link_libraries(deps::${name} INTERFACE ${${name}_BINARY})
  if(EXISTS /usr/share/doc/${package}/copyright)
    configure_file(/usr/share/doc/${package}/copyright licenses/${name}.txt COPYONLY)
  endif()
endfunction()

find_package(Threads REQUIRED)
find_dependency_files(fmt libfmt-dev fmt/core.h)
if(BITWRIGHT_SANITIZE) # which turns on Highway's assertions, and only those need its library
  find_dependency_files(highway libhwy-dev hwy/highway.h LIBRARY hwy)
else()
  find_dependency_files(highway libhwy-dev hwy/highway.h)
endif()
find_dependency_files(jpeg libjpeg-dev jpeglib.h LIBRARY jpeg)
find_dependency_files(json nlohmann-json3-dev nlohmann/json.hpp)
find_dependency_files(minizip libminizip-dev minizip/unzip.h LIBRARY libminizip.a minizip)
find_dependency_files(png libpng-dev png.h LIBRARY png)
find_dependency_files(protozero libprotozero-dev protozero/pbf_reader.hpp)
find_dependency_files(toml libtomlplusplus-dev toml++/toml.h)
find_dependency_files(zlib zlib1g-dev zlib.h LIBRARY z)

if(BITWRIGHT_CLI)
  find_dependency_files(cli11 libcli11-dev CLI/CLI.hpp)
endif()

if(BITWRIGHT_TESTS)
  find_package(GTest QUIET)
  if(NOT TARGET GTest::gmock)
    list(APPEND missing_packages libgtest-dev libgmock-dev)
  endif()
endif()

if(BITWRIGHT_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    list(APPEND missing_packages python3-dev)
  endif()
endif()

if(missing_packages)
  list(JOIN missing_packages " " names)
  message(FATAL_ERROR "Some libraries are missing. On Debian or Ubuntu, run:\n  sudo apt-get install ${names}\n")
endif()
