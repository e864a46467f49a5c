# find_package(bitwright) reads this, and gets the target bitwright::bitwright.

include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(JPEG)
find_dependency(PNG)
find_dependency(ZLIB)

find_library(bitwright_MINIZIP NAMES libminizip.a minizip)
if(NOT bitwright_MINIZIP)
  set(bitwright_FOUND FALSE)
  set(bitwright_NOT_FOUND_MESSAGE "bitwright needs minizip. On Debian or Ubuntu, install libminizip-dev.")
  return()
endif()
if(NOT TARGET bitwright::minizip)
  add_library(bitwright::minizip UNKNOWN IMPORTED)
  set_target_properties(bitwright::minizip PROPERTIES
    IMPORTED_LOCATION ${bitwright_MINIZIP} INTERFACE_LINK_LIBRARIES ZLIB::ZLIB)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/bitwright-targets.cmake)
