if(NORMKILN_TARGETS OR NORMKILN_DTYPES OR NORMKILN_PASSES)
  add_test(NAME check COMMAND normkiln_command check)
  message(STATUS "The library is narrowed, so its only test is `normkiln check`")
  return()
endif()

add_subdirectory(../examples/gpt2 gpt2)
add_test(NAME gpt2_example COMMAND gpt2_example "${PROJECT_SOURCE_DIR}/examples/gpt2")

if(CMAKE_CROSSCOMPILING)
  set(NORMKILN_GOOGLETEST_DIR /usr/src/googletest CACHE PATH "GoogleTest's source, for a cross build")
  set(INSTALL_GTEST OFF)
  add_subdirectory("${NORMKILN_GOOGLETEST_DIR}" googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0)
  target_compile_options(gmock PRIVATE -O0)
else()
  find_package(GTest REQUIRED CONFIG)
endif()

function(normkiln_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" FILTER SOURCES)
  add_executable(${name} ${arg_SOURCES})
  normkiln_internal_target(${name})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE GTest::gmock_main normkiln_verify)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 ${arg_FILTER})
endfunction()

file(GLOB runtime_tests CONFIGURE_DEPENDS runtime/*_test.cpp)
set(not_huge --gtest_filter=-Huge.*)  # billions of elements take too long under emulation
normkiln_add_test(runtime_tests SOURCES ${runtime_tests} FILTER "$<$<BOOL:${CMAKE_CROSSCOMPILING}>:${not_huge}>")
target_link_libraries(runtime_tests PRIVATE normkiln)
target_link_options(runtime_tests PRIVATE LINKER:--wrap=malloc)

add_executable(digest runtime/digest.cpp)
normkiln_internal_target(digest)
target_link_libraries(digest PRIVATE normkiln_verify normkiln)

if(NOT TARGET normkiln_schedules)
  return()  # the compiler is built elsewhere
endif()

if(NORMKILN_CUDA)
  add_subdirectory(stand_in)
  add_subdirectory(cuda)
endif()

find_package(nlohmann_json 3.11 REQUIRED)
find_path(NORMKILN_VALIJSON_DIR valijson/validator.hpp REQUIRED DOC "valijson's headers (Debian: libvalijson-dev)")
normkiln_add_test(tool_tests SOURCES tools/command_test.cpp generators/compiler_test.cpp generators/schedule_test.cpp)
target_include_directories(tool_tests SYSTEM PRIVATE "${NORMKILN_VALIJSON_DIR}")
target_link_libraries(tool_tests PRIVATE normkiln_schedules normkiln)
add_dependencies(tool_tests normkiln_command normkiln-gen)
target_compile_definitions(tool_tests PRIVATE
  VALIJSON_USE_EXCEPTIONS=1
  NORMKILN_COMMAND="$<TARGET_FILE:normkiln_command>"
  NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>"
  NORMKILN_LIBRARY="$<TARGET_FILE:normkiln>"
  SCHEDULES_DIR="${PROJECT_SOURCE_DIR}/schedules")

add_subdirectory(tune)

# What scripts/lint needs to parse every file.
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/lint_flags.txt" CONTENT
  "-isystem$<TARGET_PROPERTY:normkiln::Halide,INTERFACE_INCLUDE_DIRECTORIES>
-isystem$<TARGET_PROPERTY:normkiln::LLVM,INTERFACE_INCLUDE_DIRECTORIES>
-D$<JOIN:$<TARGET_PROPERTY:tune_tests,COMPILE_DEFINITIONS>,\n-D>
-D$<JOIN:$<TARGET_PROPERTY:tool_tests,COMPILE_DEFINITIONS>;$<TARGET_PROPERTY:normkiln-gen,COMPILE_DEFINITIONS>,\n-D>
")

if(NOT NORMKILN_ALL_TESTS)
  return()
endif()

# The runtime is compiled again, so only the kernels come from the library. Guard pages watch over those.
_normkiln_add_runtime(sanitized_runtime)
normkiln_add_test(sanitized_tests SOURCES ${runtime_tests} FILTER --gtest_filter=-EveryKernel.Keeps*)
add_dependencies(sanitized_tests normkiln)
target_link_libraries(sanitized_tests PRIVATE sanitized_runtime "$<TARGET_PROPERTY:normkiln,NORMKILN_KERNELS>")
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(sanitized_runtime PRIVATE ${sanitizers} -g1)
target_compile_options(sanitized_tests PRIVATE ${sanitizers} -g1)
target_link_options(sanitized_tests PRIVATE ${sanitizers} LINKER:--wrap=malloc)

# Halide and LLVM rearrange each schedule differently, and the markers have to survive them all.
add_executable(write_random_schedules generators/write_random_schedules.cpp)
normkiln_internal_target(write_random_schedules)
target_link_libraries(write_random_schedules PRIVATE nlohmann_json::nlohmann_json)
set(random_files "")
foreach(target x86-baseline x86-avx2 x86-avx512)
  list(APPEND random_files "${CMAKE_CURRENT_BINARY_DIR}/random-${target}.json")
  add_custom_command(OUTPUT random-${target}.json COMMAND write_random_schedules ${target} 20 1 > random-${target}.json
                     DEPENDS write_random_schedules)
endforeach()
normkiln_add_library(random_kernels SCHEDULES ${random_files} cuda/unusual_schedules.json)
add_executable(random_kernels_command ../tools/bench/onednn_absent.cpp)
normkiln_internal_target(random_kernels_command)
target_link_libraries(random_kernels_command PRIVATE normkiln_subcommands normkiln_verify random_kernels)
add_test(NAME random_schedules COMMAND random_kernels_command check)
if(NORMKILN_CUDA)
  normkiln_add_stand_in_test(unusual_cuda_schedules random_kernels_command check --device cuda)
  normkiln_add_stand_in_test(sanitized_cuda_layouts sanitized_tests --gtest_brief=1 --gtest_filter=Layout.AnyStrides*)
endif()

get_target_property(halide_root normkiln::Halide ROOT)
set(arm "${CMAKE_CURRENT_BINARY_DIR}/arm")
add_test(NAME arm_build COMMAND "${PROJECT_SOURCE_DIR}/scripts/cross-arm" "${arm}" "-DNORMKILN_HALIDE_ROOT=${halide_root}"
                                -DNORMKILN_CUDA=OFF)
set_tests_properties(arm_build PROPERTIES FIXTURES_SETUP arm PROCESSORS 2)
# Both cores run the same code, so they share the tests. The older one, which lacks more instructions, runs every kernel.
set(runtime_only Layout.*:Resources.*)
set(filter_cortex-a53 ${not_huge}:${runtime_only})
set(filter_neoverse-n1 --gtest_filter=${runtime_only}:Values.*:Rounding.*)
foreach(cpu cortex-a53 neoverse-n1)
  add_test(NAME runtime_tests_on_${cpu} COMMAND qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu ${cpu}
                                                "${arm}/bin/runtime_tests" --gtest_brief=1 ${filter_${cpu}})
  set_tests_properties(runtime_tests_on_${cpu} PROPERTIES FIXTURES_REQUIRED arm)
endforeach()
add_test(NAME same_bits COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/runtime/same_bits" "$<TARGET_FILE:digest>" "${arm}/bin/digest")

foreach(case install linking find_package plain_make fetch_content add_subdirectory arm_package tune)
  add_test(NAME consumer_${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/consumers/run" ${case} "${PROJECT_SOURCE_DIR}"
                                         "${CMAKE_CURRENT_BINARY_DIR}/consumers" "${halide_root}")
endforeach()
set_tests_properties(consumer_install PROPERTIES FIXTURES_SETUP prefix)
set_tests_properties(consumer_linking consumer_find_package consumer_plain_make consumer_add_subdirectory
                     PROPERTIES FIXTURES_REQUIRED prefix)
set_tests_properties(same_bits consumer_arm_package PROPERTIES FIXTURES_REQUIRED arm ENVIRONMENT "ARM_BUILD=${arm}")
set_tests_properties(consumer_tune PROPERTIES FIXTURES_REQUIRED "arm;prefix" ENVIRONMENT "ARM_BUILD=${arm}")
