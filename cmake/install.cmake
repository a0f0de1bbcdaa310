# The folders of a prefix are fixed, since its parts find each other by relative paths, so that it can be moved.
# It gets every component. The wheels leave out `folder`, and the compiler's wheel takes `compiler` and `static`.
include(CMakePackageConfigHelpers)

add_custom_target(normkiln_installed)
add_dependencies(normkiln_installed normkiln normkiln_shared)
if(TARGET normkiln_portable_command)
  add_dependencies(normkiln_installed normkiln_portable_command)
endif()

install(TARGETS normkiln EXPORT normkiln-targets ARCHIVE DESTINATION lib COMPONENT static)
install(TARGETS normkiln_shared EXPORT normkiln-shared LIBRARY DESTINATION lib COMPONENT folder)
install(DIRECTORY runtime/include/ DESTINATION include)
install(DIRECTORY schedules ops DESTINATION share/normkiln)
install(DIRECTORY examples DESTINATION share/normkiln  # add_subdirectory needs the checkout
        PATTERN add_subdirectory EXCLUDE PATTERN build EXCLUDE PATTERN __pycache__ EXCLUDE)
install(DIRECTORY runtime DESTINATION share/normkiln PATTERN include EXCLUDE)
install(FILES "${normkiln_runtime_object}" DESTINATION lib/normkiln)
install(FILES LICENSE README.md CHANGELOG.md CONTRIBUTING.md DESTINATION share/doc/normkiln)
install(DIRECTORY docs DESTINATION share/doc/normkiln)
if(normkiln_gen_build)
  install(SCRIPT "${normkiln_gen_build}/cmake_install.cmake")
endif()

# What was written against a release keeps working in every later one.
write_basic_package_version_file(normkiln-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT normkiln-targets NAMESPACE normkiln:: DESTINATION lib/cmake/normkiln COMPONENT static)
install(EXPORT normkiln-shared NAMESPACE normkiln:: DESTINATION lib/cmake/normkiln)
install(FILES cmake/normkiln-config.cmake cmake/NormkilnAbi.cmake cmake/NormkilnAddLibrary.cmake
        "${PROJECT_BINARY_DIR}/normkiln-config-version.cmake" DESTINATION lib/cmake/normkiln)
configure_file(cmake/normkiln.pc.in normkiln.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/normkiln.pc" DESTINATION lib/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME "linux-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_SOURCE_IGNORE_FILES "/[.]git/;/[.]deps/;/build[^/]*/")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
