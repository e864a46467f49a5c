# What goes into a wheel, or else what `cmake --install` installs.

set(notices ${PROJECT_BINARY_DIR}/licenses)
file(MAKE_DIRECTORY ${notices})

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  install(TARGETS _core DESTINATION bitwright)
  install(TARGETS bitwright_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(DIRECTORY ${notices}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/third-party)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(BITWRIGHT_CLI)
  install(TARGETS bitwright_cli)
endif()
install(DIRECTORY include/bitwright TYPE INCLUDE PATTERN detail EXCLUDE)
install(FILES LICENSE NOTICE TYPE DOC)
install(DIRECTORY ${notices}/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/third-party)

# The library is static, so a program links these too. bitwright-config.cmake finds them.
target_link_libraries(bitwright INTERFACE
  "$<INSTALL_INTERFACE:$<LINK_ONLY:JPEG::JPEG>;$<LINK_ONLY:PNG::PNG>;$<LINK_ONLY:bitwright::minizip>>")
install(TARGETS bitwright EXPORT bitwright-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitwright)
install(EXPORT bitwright-targets NAMESPACE bitwright:: DESTINATION ${config_folder})
write_basic_package_version_file(bitwright-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/bitwright-config.cmake ${PROJECT_BINARY_DIR}/bitwright-config-version.cmake
  DESTINATION ${config_folder})
