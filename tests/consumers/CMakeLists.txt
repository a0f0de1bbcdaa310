foreach(case install linking cuda_example find_package plain_make op_files one_op shared installed_shared musl
             same_name same_op errors
             fetch_content add_subdirectory arm_package tune)
  add_test(NAME consumer_${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" ${case} "${PROJECT_SOURCE_DIR}"
                                         "${PROJECT_BINARY_DIR}" "${halide_root}")
endforeach()
set_tests_properties(consumer_install PROPERTIES FIXTURES_SETUP prefix)
set_tests_properties(consumer_linking consumer_cuda_example consumer_find_package consumer_plain_make
                     consumer_op_files consumer_one_op consumer_shared consumer_installed_shared consumer_musl consumer_add_subdirectory
                     consumer_same_name consumer_same_op consumer_errors
                     PROPERTIES FIXTURES_REQUIRED prefix)
set_tests_properties(consumer_cuda_example consumer_musl consumer_same_name consumer_errors PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(consumer_fetch_content PROPERTIES ENVIRONMENT "${reuse_compiler}")
set_tests_properties(consumer_arm_package PROPERTIES FIXTURES_REQUIRED arm ENVIRONMENT "ARM_BUILD=${arm_build}")
set_tests_properties(consumer_tune PROPERTIES FIXTURES_REQUIRED "arm;prefix" ENVIRONMENT "ARM_BUILD=${arm_build}")

add_test(NAME consumer_soname
         COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/check_soname.py" "$<TARGET_SONAME_FILE_NAME:normkiln_shared>")
