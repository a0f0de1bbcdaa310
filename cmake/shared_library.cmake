# libnormkiln_shared.so: the kernels of the static library, from its cache, with the public functions and the list
# of tables exported.
get_target_property(command normkiln NORMKILN_COMMAND)
get_target_property(kernels normkiln NORMKILN_KERNELS)
set(folder "${PROJECT_BINARY_DIR}/normkiln_shared.normkiln")
file(CONFIGURE OUTPUT "${folder}/exports.map" CONTENT "{ global: normkiln_*; local: *; };\n")
add_custom_command(OUTPUT "${folder}/libkernels.a"
  COMMAND ${command} --exports --output "${folder}/libkernels.a"
  DEPENDS normkiln "${kernels}" COMMENT "Exporting the functions of the shared library" VERBATIM)

add_library(normkiln_shared SHARED $<TARGET_OBJECTS:normkiln_runtime> "${folder}/libkernels.a")
add_library(normkiln::shared ALIAS normkiln_shared)
target_link_libraries(normkiln_shared PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,${folder}/libkernels.a>" m ${CMAKE_DL_LIBS})
target_link_options(normkiln_shared PRIVATE "LINKER:--version-script=${folder}/exports.map"
                    LINKER:-z,defs,-z,noexecstack,--as-needed)
target_include_directories(normkiln_shared SYSTEM INTERFACE
                           "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>" $<INSTALL_INTERFACE:include>)
# SOVERSION rises whenever a public struct or a function's symbol changes. CONTRIBUTING.md says how.
set_target_properties(normkiln_shared PROPERTIES
  EXPORT_NAME shared SOVERSION 0 LINKER_LANGUAGE C LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/lib>")
