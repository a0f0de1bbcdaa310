find_package(GTest REQUIRED CONFIG)
find_package(nlohmann_json 3.11 REQUIRED)
find_path(NORMKILN_VALIJSON_DIR valijson/validator.hpp REQUIRED DOC "valijson's headers (Debian: libvalijson-dev)")

function(normkiln_add_test name)
  add_executable(${name} ${ARGN})
  normkiln_internal_target(${name})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

set(runtime_tests
  cpp_interface_test.cpp kernels_test.cpp layout_test.cpp refusals_test.cpp resources_test.cpp rounding_test.cpp
  shapes_test.cpp values_test.cpp)
normkiln_add_test(runtime_tests ${runtime_tests})
target_link_libraries(runtime_tests PRIVATE normkiln_verify normkiln)
target_link_options(runtime_tests PRIVATE LINKER:--wrap=malloc)

normkiln_add_test(tool_tests command_test.cpp compiler_test.cpp schedule_test.cpp)
target_include_directories(tool_tests SYSTEM PRIVATE "${NORMKILN_VALIJSON_DIR}")
target_link_libraries(tool_tests PRIVATE normkiln_schedules normkiln_verify normkiln)
add_dependencies(tool_tests normkiln_command normkiln-gen)
target_compile_definitions(tool_tests PRIVATE
  VALIJSON_USE_EXCEPTIONS=1
  NORMKILN_COMMAND="$<TARGET_FILE:normkiln_command>"
  NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>"
  NORMKILN_LIBRARY="$<TARGET_FILE:normkiln>"
  SCHEDULES_DIR="${PROJECT_SOURCE_DIR}/schedules")

if(NORMKILN_SANITIZED_TESTS)
  # The runtime is compiled again, so only the kernels come from the library. Guard pages watch over those.
  get_target_property(runtime_sources normkiln_runtime SOURCES)
  list(TRANSFORM runtime_sources PREPEND "${PROJECT_SOURCE_DIR}/runtime/")
  normkiln_add_test(sanitized_tests ${runtime_tests} ${runtime_sources})
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(sanitized_tests PRIVATE ${sanitizers} -g1)
  target_link_options(sanitized_tests PRIVATE ${sanitizers} LINKER:--wrap=malloc)
  target_link_libraries(sanitized_tests PRIVATE normkiln_verify normkiln)
endif()

# What scripts/lint needs to parse every file.
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/lint_flags.txt" CONTENT
  "-isystem$<TARGET_PROPERTY:normkiln::Halide,INTERFACE_INCLUDE_DIRECTORIES>
-isystem$<TARGET_PROPERTY:normkiln::LLVM,INTERFACE_INCLUDE_DIRECTORIES>
-D$<JOIN:$<TARGET_PROPERTY:tool_tests,COMPILE_DEFINITIONS>;$<TARGET_PROPERTY:normkiln_command,COMPILE_DEFINITIONS>,\n-D>
")
