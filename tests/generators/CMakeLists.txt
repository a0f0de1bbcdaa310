find_package(nlohmann_json 3.11 REQUIRED)
find_path(NORMKILN_VALIJSON_DIR valijson/validator.hpp REQUIRED DOC "valijson's headers (Debian: libvalijson-dev)")
normkiln_add_tests(generator_tests --gtest_filter=-Compiler.Neon*)
target_include_directories(generator_tests SYSTEM PRIVATE "${NORMKILN_VALIJSON_DIR}")
target_link_libraries(generator_tests PRIVATE normkiln_parser)
add_dependencies(generator_tests normkiln-gen normkiln)
target_compile_definitions(generator_tests PRIVATE
  VALIJSON_USE_EXCEPTIONS=1 NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>" SCHEDULES_DIR="${PROJECT_SOURCE_DIR}/schedules")

# It leaves its kernels to the ARM build.
add_test(NAME neon_loops COMMAND generator_tests --gtest_brief=1 --gtest_filter=Compiler.Neon*)
set_tests_properties(neon_loops PROPERTIES COST 1000)

if(NOT NORMKILN_ALL_TESTS)
  return()
endif()

file(GLOB op_reader CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/generators/spec/op/*.cpp")
add_executable(fuzz_op_files fuzz_op_files.cpp ${op_reader} "${PROJECT_SOURCE_DIR}/generators/spec/json_file.cpp")
normkiln_internal_target(fuzz_op_files)
set_target_properties(fuzz_op_files PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_definitions(fuzz_op_files PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}" _GLIBCXX_ASSERTIONS)
target_compile_options(fuzz_op_files PRIVATE ${sanitizers} -O0 -g1)
target_link_options(fuzz_op_files PRIVATE ${sanitizers})
target_link_libraries(fuzz_op_files PRIVATE nlohmann_json::nlohmann_json)
add_test(NAME fuzz_op_files COMMAND fuzz_op_files 1000 1)

# Halide and LLVM rearrange each schedule differently, and the markers have to survive them all.
add_executable(write_random_schedules write_random_schedules.cpp)
normkiln_internal_target(write_random_schedules)
target_compile_options(write_random_schedules PRIVATE -O0)
target_link_libraries(write_random_schedules PRIVATE normkiln_parser)
_normkiln_targets_of(targets X86)
set(random_files "")
foreach(target IN LISTS targets)
  list(APPEND random_files "${CMAKE_CURRENT_BINARY_DIR}/random-${target}.json")
  add_custom_command(OUTPUT random-${target}.json COMMAND write_random_schedules ${target} 20 1 > random-${target}.json
                     DEPENDS write_random_schedules)
endforeach()
normkiln_add_library(random_kernels SCHEDULES ${random_files} ../cuda/unusual_schedules.json)

add_dependencies(random_kernels normkiln)  # whose general kernels it then finds in the cache

normkiln_add_command(random_kernels_command random_kernels)
add_test(NAME random_schedules COMMAND random_kernels_command check)
if(NORMKILN_CUDA)
  add_test(NAME unusual_cuda_schedules COMMAND random_kernels_command check --device cuda)
  normkiln_use_stand_in(unusual_cuda_schedules)
endif()
