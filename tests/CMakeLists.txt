if(NORMKILN_TARGETS OR NORMKILN_DTYPES OR NORMKILN_OPS OR NORMKILN_PASSES)
  add_test(NAME check COMMAND normkiln_command check)
  message(STATUS "The library is narrowed, so its only test is `normkiln check`")
  return()
endif()

if(CMAKE_CROSSCOMPILING)
  set(NORMKILN_GOOGLETEST_DIR /usr/src/googletest CACHE PATH "GoogleTest's source, for a cross build")
  set(INSTALL_GTEST OFF)
  add_subdirectory("${NORMKILN_GOOGLETEST_DIR}" googletest EXCLUDE_FROM_ALL SYSTEM)
  target_compile_options(gtest PRIVATE -O0)
  target_compile_options(gmock PRIVATE -O0)
else()
  find_package(GTest REQUIRED CONFIG)
endif()

# Tests are compiled unoptimised and as one unit, since GoogleTest's templates take most of the time.
function(normkiln_test_target name)
  normkiln_internal_target(${name})
  target_compile_options(${name} PRIVATE -O0 "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")  # the same in any clone
  target_compile_definitions(${name} PRIVATE SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PRIVATE GTest::gmock_main)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  set_property(GLOBAL APPEND PROPERTY NORMKILN_LINTED_TARGETS ${name})
endfunction()

# A program of the current folder's *_test.cpp, and a test of the same name that runs it with the other arguments.
function(normkiln_add_tests name)
  file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
  add_executable(${name} ${sources})
  normkiln_test_target(${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 ${ARGN})
endfunction()

function(normkiln_use_stand_in)
  set_property(TEST ${ARGN} APPEND PROPERTY ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=set:${PROJECT_BINARY_DIR}/stand_in" CUDA_VISIBLE_DEVICES=unset: NORMKILN_TEST_CUDA=set:1)
endfunction()

# normkiln_add_recorded_test(<name> INPUTS <file or folder>... COMMAND <word>...)
# For the emulators and the older torch: a test that is skipped if it has passed on the same inputs.
function(normkiln_add_recorded_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INPUTS;COMMAND")
  add_test(NAME ${name} COMMAND "${PROJECT_SOURCE_DIR}/tests/support/unless_passed" ${arg_INPUTS} -- ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

set(arm_root /usr/aarch64-linux-gnu)
function(normkiln_add_arm_test name cpu program filter)
  normkiln_add_recorded_test(${name} INPUTS ${arm_root}/lib
    COMMAND qemu-aarch64 -L ${arm_root} -cpu ${cpu} "${arm_build}/bin/${program}" --gtest_brief=1 --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED arm)
endfunction()

# In the place of a test that needs a tool: it is skipped, and fails in CI.
function(normkiln_lacks_tool test tool)
  add_test(NAME ${test} COMMAND sh -c "\"$0\" \"$@\" && exit 77" "${PROJECT_SOURCE_DIR}/scripts/missing-tool" "${tool}" ${test})
  set_tests_properties(${test} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

# For op files that exist only to be run. Empty: all of them.
set(runnable_targets "")
file(STRINGS /proc/cpuinfo has_avx512 REGEX avx512bw LIMIT_COUNT 1)
if(NOT has_avx512 AND NOT CMAKE_CROSSCOMPILING)
  _normkiln_choose_targets(runnable_targets)
  list(REMOVE_ITEM runnable_targets x86-avx512)
endif()

add_subdirectory(../examples/gpt2 gpt2)
target_compile_options(gpt2_example PRIVATE -O0)
add_test(NAME gpt2_example COMMAND gpt2_example "${PROJECT_SOURCE_DIR}/examples/gpt2")

if(NOT TARGET normkiln::Halide)  # the compiler is built elsewhere
  set(NORMKILN_ALL_TESTS OFF)
  add_subdirectory(runtime)
  add_subdirectory(formulas)
  return()
endif()

get_target_property(halide_root normkiln::Halide ROOT)
set(arm_build "${CMAKE_CURRENT_BINARY_DIR}/arm")
# The environment of a test that goes through cmake/host_compiler.cmake.
set(reuse_compiler "CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CURRENT_SOURCE_DIR}/consumers/reuse_objects"
                   "NORMKILN_BUILT=${PROJECT_BINARY_DIR}")

add_subdirectory(runtime)
add_subdirectory(stand_in)
if(NORMKILN_CUDA)
  add_subdirectory(cuda)
else()
  normkiln_lacks_tool(cuda_tests NORMKILN_CUDA=ON)
endif()
add_subdirectory(either)
add_subdirectory(formulas)
add_subdirectory(generators)
add_subdirectory(tools)
add_subdirectory(tune)
if(NORMKILN_ALL_TESTS)
  add_subdirectory(cmake)
  add_subdirectory(consumers)
endif()

# What scripts/lint needs to parse every file.
get_property(definitions GLOBAL PROPERTY NORMKILN_LINTED_TARGETS)
list(APPEND definitions normkiln_gen_main)
list(TRANSFORM definitions REPLACE ".+" "$<TARGET_PROPERTY:\\0,COMPILE_DEFINITIONS>")
file(GENERATE OUTPUT "${PROJECT_BINARY_DIR}/lint_flags.txt" CONTENT
  "-isystem$<TARGET_PROPERTY:normkiln::Halide,INTERFACE_INCLUDE_DIRECTORIES>
-isystem$<TARGET_PROPERTY:normkiln::LLVM,INTERFACE_INCLUDE_DIRECTORIES>
-D$<JOIN:$<REMOVE_DUPLICATES:${definitions}>,\n-D>
")
