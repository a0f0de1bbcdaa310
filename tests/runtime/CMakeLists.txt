# Compiled once, for the plain and the sanitized runtime. Only the C++ interface has code of its own in them.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
list(FILTER sources EXCLUDE REGEX "/cpp_interface_test.cpp$")
add_library(runtime_test_objects OBJECT ${sources})
normkiln_test_target(runtime_test_objects)

function(normkiln_add_runtime_tests name filter)  # in two halves, one for each core
  add_executable(${name} cpp_interface_test.cpp)
  normkiln_test_target(${name})
  target_link_libraries(${name} PRIVATE runtime_test_objects normkiln_verify ${ARGN})
  target_link_options(${name} PRIVATE LINKER:--wrap=malloc)
  foreach(half 0 1)
    add_test(NAME ${name}_${half} COMMAND ${name} --gtest_brief=1 "--gtest_filter=${filter}")
    set_tests_properties(${name}_${half} PROPERTIES ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
  endforeach()
endfunction()

set(not_huge -Huge.*)  # billions of elements take too long under emulation
normkiln_add_runtime_tests(runtime_tests ${not_huge} normkiln)
if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME huge_tensors COMMAND runtime_tests --gtest_brief=1 --gtest_filter=Huge.*)
endif()

add_executable(digest digest.cpp)
normkiln_internal_target(digest)
target_link_libraries(digest PRIVATE normkiln_verify normkiln)

if(NOT NORMKILN_ALL_TESTS)
  return()
endif()

# The runtime is compiled again, so only the kernels come from the library. Guard pages watch over those.
# Tests of values alone are left out.
_normkiln_add_runtime(sanitized_runtime)
normkiln_add_runtime_tests(sanitized_tests -Every*Kernel.Keeps*:Values.*:Rounding.*
                           sanitized_runtime "$<TARGET_PROPERTY:normkiln,NORMKILN_KERNELS>")
add_dependencies(sanitized_tests normkiln)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(sanitized_runtime PRIVATE ${sanitizers} -g1 -Og)
target_compile_options(sanitized_tests PRIVATE ${sanitizers} -g1)
target_link_options(sanitized_tests PRIVATE ${sanitizers})

add_test(NAME arm_build COMMAND "${PROJECT_SOURCE_DIR}/scripts/cross-arm" "${arm_build}" -DNORMKILN_CUDA=OFF
                                "-DNORMKILN_HALIDE_ROOT=${halide_root}" "-DNORMKILN_LLVM_CONFIG=${NORMKILN_LLVM_CONFIG}")
set_tests_properties(arm_build PROPERTIES FIXTURES_SETUP arm DEPENDS neon_loops COST 1000 ENVIRONMENT "${reuse_compiler}")
# Both cores run the same code, so they share the tests. The older one, which lacks more instructions, runs every kernel.
# They leave out large inputs and logic that is the same on any CPU; same_bits ties their results to those of x86.
set(runtime_only Layout.*:Resources.*:OpLayout.*:OpCalls.*)
set(left_out *.IsChosenInside*:*.AnyStrides*:*.TheNumberOfThreads*:Overlap.*:*VeryWide*:*MillionsWide*:*OfManyRows*:*CountsEveryRow*)
set(filter_cortex-a53 ${not_huge}:${runtime_only}:${left_out})
set(filter_neoverse-n1 ${runtime_only}:Rounding.*-${left_out})
foreach(cpu cortex-a53 neoverse-n1)
  normkiln_add_arm_test(runtime_tests_on_${cpu} ${cpu} runtime_tests ${filter_${cpu}})
endforeach()

set(same_bits "${CMAKE_CURRENT_SOURCE_DIR}/same_bits")
foreach(target baseline avx2 avx512)
  add_test(NAME same_bits_${target} COMMAND "${same_bits}" ${target} "$<TARGET_FILE:digest>" baseline.digest)
endforeach()
normkiln_add_recorded_test(same_bits_on_arm INPUTS qemu-aarch64 ${arm_root}/lib
                           COMMAND "${same_bits}" on_arm "${arm_build}/bin/digest" baseline.digest)
normkiln_add_recorded_test(same_bits_on_older_x86 INPUTS qemu-x86_64
                           COMMAND "${same_bits}" on_older_x86 "$<TARGET_FILE:digest>" baseline.digest)
set_tests_properties(same_bits_baseline PROPERTIES FIXTURES_SETUP baseline)
set_tests_properties(same_bits_avx2 same_bits_avx512 same_bits_on_older_x86 PROPERTIES FIXTURES_REQUIRED baseline SKIP_RETURN_CODE 77)
set_tests_properties(same_bits_on_arm PROPERTIES FIXTURES_REQUIRED "arm;baseline")
