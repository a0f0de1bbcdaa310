# What only the wheels hold: the components `wheel` and `compiler_wheel`.
set(folder "${PROJECT_BINARY_DIR}/for_wheels")

# A wheel cannot hold a link, but the shared library needs two names: one for the linker and ctypes, and its soname for the
# loader. So it lies under the first, and under the second lies an empty library that depends on the first. The linker
# records a dependency by its soname, so that one is linked to a stand-in which has no other name.
get_target_property(soversion normkiln_shared SOVERSION)
file(CONFIGURE OUTPUT "${folder}/empty.c" CONTENT "typedef int nothing;\n")
add_library(normkiln_plain_name SHARED "${folder}/empty.c")
set_target_properties(normkiln_plain_name PROPERTIES OUTPUT_NAME normkiln_shared LIBRARY_OUTPUT_DIRECTORY "${folder}")
add_library(normkiln_soname MODULE "${folder}/empty.c")
set_target_properties(normkiln_soname PROPERTIES OUTPUT_NAME normkiln_shared SUFFIX .so.${soversion}
  LIBRARY_OUTPUT_DIRECTORY "${folder}" BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
target_link_libraries(normkiln_soname PRIVATE normkiln_plain_name)
target_link_options(normkiln_soname PRIVATE LINKER:--no-as-needed,--disable-new-dtags)
install(TARGETS normkiln_soname DESTINATION lib COMPONENT wheel EXCLUDE_FROM_ALL)
install(PROGRAMS "$<TARGET_FILE:normkiln_shared>" DESTINATION lib RENAME libnormkiln_shared.so COMPONENT wheel EXCLUDE_FROM_ALL)

# -lnormkiln reaches the static library through two linker scripts. Without the compiler's wheel, the linker reports that it
# cannot find the second, whose name says what to do.
set(advice install-the-wheel-normkiln-compiler-for-libnormkiln.a)
file(CONFIGURE OUTPUT "${folder}/libnormkiln.so" CONTENT "INPUT(${advice})\n")
file(CONFIGURE OUTPUT "${folder}/${advice}" CONTENT "INPUT(libnormkiln.a)\n")
install(FILES "${folder}/libnormkiln.so" DESTINATION lib COMPONENT wheel EXCLUDE_FROM_ALL)
install(FILES "${folder}/${advice}" DESTINATION lib COMPONENT compiler_wheel EXCLUDE_FROM_ALL)
