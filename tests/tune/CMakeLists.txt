add_library(meddling_module MODULE meddling_module.cpp)
normkiln_internal_target(meddling_module)

# A test links this with the library that it has tuned and generated.
add_library(selection_probe OBJECT selection_probe.cpp)
normkiln_internal_target(selection_probe)

normkiln_add_tests(tune_tests)
target_sources(tune_tests PRIVATE ../released/released_test.cpp)
target_link_libraries(tune_tests PRIVATE normkiln_tuner normkiln_verify normkiln)
add_dependencies(tune_tests normkiln_command normkiln-gen meddling_module selection_probe stand_in_driver)
target_compile_definitions(tune_tests PRIVATE
  NORMKILN_COMMAND="$<TARGET_FILE:normkiln_command>"
  NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>"
  SCHEDULES_DIR="${PROJECT_SOURCE_DIR}/schedules"
  KERNEL_CACHE="${PROJECT_BINARY_DIR}/normkiln.normkiln/cache"
  RELEASED_DIR="${PROJECT_SOURCE_DIR}/tests/released"
  STAND_IN_DIR="${PROJECT_BINARY_DIR}/stand_in"
  CXX_COMPILER="${CMAKE_CXX_COMPILER}"
  MEDDLING_MODULE="$<TARGET_FILE:meddling_module>"
  SELECTION_PROBE="$<TARGET_OBJECTS:selection_probe>"
  OPEN_RUNTIME="$<TARGET_OBJECTS:normkiln_runtime>"
  VERIFY_LIBRARY="$<TARGET_FILE:normkiln_verify>")
