foreach(case layers versions rebuilds stale_kernels missing_tool records cached_objects)
  add_test(NAME build_${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" ${case} "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}"
                                      "${halide_root}" "${NORMKILN_LLVM_CONFIG}")
endforeach()
set_tests_properties(build_cached_objects PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(build_rebuilds build_stale_kernels PROPERTIES ENVIRONMENT "${reuse_compiler}")
