# The shipped PTX, run by the stand-in driver.
normkiln_add_tests(cuda_tests --gtest_filter=-Toolkit.*)
target_compile_definitions(cuda_tests PRIVATE NORMKILN_COMMAND="$<TARGET_FILE:normkiln_command>"
                                              NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>")
target_link_libraries(cuda_tests PRIVATE normkiln_verify normkiln stand_in_driver)
add_dependencies(cuda_tests normkiln_command)
set_source_files_properties(toolkit_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # cuda.h clashes with the stand-in

normkiln_add_recorded_test(cuda_check INPUTS "$<TARGET_FILE:stand_in_driver>"
                           COMMAND "$<TARGET_FILE:normkiln_command>" check --device cuda)
normkiln_add_recorded_test(cuda_promises INPUTS "$<TARGET_FILE:stand_in_driver>"
                           COMMAND "$<TARGET_FILE:runtime_tests>" --gtest_brief=1 --gtest_filter=*/cuda:-Resources.*)
add_test(NAME cuda_bits COMMAND bash -c [[diff "$1" <("$0" cuda | grep -E '^(layer|rms)_norm ')]]
         "$<TARGET_FILE:digest>" "${CMAKE_CURRENT_SOURCE_DIR}/bits.digest")
normkiln_use_stand_in(cuda_tests cuda_check cuda_promises cuda_bits)
if(TARGET sanitized_tests)
  add_test(NAME sanitized_cuda_layouts COMMAND sanitized_tests --gtest_brief=1 --gtest_filter=Layout.AnyStrides*)
  normkiln_use_stand_in(sanitized_cuda_layouts)
endif()

# NVIDIA's own tools have a say where they are installed. FindCUDAToolkit would ask for more than these two files.
find_program(NORMKILN_PTXAS ptxas PATHS /usr/local/cuda/bin "${PROJECT_SOURCE_DIR}/.deps/cuda/bin")
if(NOT NORMKILN_PTXAS)
  normkiln_lacks_tool(cuda_toolkit ptxas)
  return()
endif()
file(REAL_PATH "${NORMKILN_PTXAS}" toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
add_test(NAME cuda_toolkit COMMAND cuda_tests --gtest_brief=1 --gtest_filter=Toolkit.*)
set_tests_properties(cuda_toolkit PROPERTIES ENVIRONMENT_MODIFICATION "PATH=path_list_prepend:${toolkit}")
if(EXISTS "${toolkit}/../include/cuda.h")
  target_compile_options(cuda_tests PRIVATE "-idirafter${toolkit}/../include")
else()
  normkiln_lacks_tool(cuda_declarations cuda.h)
endif()
