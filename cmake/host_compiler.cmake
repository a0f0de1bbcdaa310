# Builds normkiln-gen in a build of its own, for the machine that is building. So neither a cross toolchain nor the flags
# of a project that includes this one reach it. Sets normkiln_gen and normkiln_gen_build.

set(normkiln_gen_build "${PROJECT_BINARY_DIR}/compiler")
set(normkiln_gen "${normkiln_gen_build}/bin/normkiln-gen")

set(settings -DNORMKILN_COMPILER_ONLY=ON -DCMAKE_BUILD_TYPE=Release)
set(passed_on NORMKILN_HALIDE_ROOT NORMKILN_LLVM_CONFIG NORMKILN_STATIC_LLVM NORMKILN_MIMALLOC)
if(NOT CMAKE_CROSSCOMPILING)
  list(APPEND passed_on CMAKE_CXX_COMPILER CMAKE_PREFIX_PATH)
endif()
foreach(variable IN LISTS passed_on)
  if(DEFINED ${variable})
    string(REPLACE ";" "\\;" value "${${variable}}")
    list(APPEND settings "-D${variable}=${value}")
  endif()
endforeach()
string(REPLACE " Multi-Config" "" generator "${CMAKE_GENERATOR}")
set(clean_environment "${CMAKE_COMMAND}" -E env --unset=CC --unset=CXX --unset=CFLAGS --unset=CXXFLAGS --unset=LDFLAGS
    --unset=CMAKE_TOOLCHAIN_FILE --unset=MAKEFLAGS)

# Configured now, so that a missing dependency is reported at once.
execute_process(
  COMMAND ${clean_environment} "${CMAKE_COMMAND}" -S "${PROJECT_SOURCE_DIR}" -B "${normkiln_gen_build}" -G "${generator}"
          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" --no-warn-unused-cli ${settings}
  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
if(failed)
  message(FATAL_ERROR "normkiln-gen cannot be built. Set NORMKILN_GEN to an existing one, or mend this:\n${errors}")
endif()

# That build is asked every time, since only it knows what the compiler is made from.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
add_custom_target(normkiln-gen
  COMMAND ${clean_environment} "${CMAKE_COMMAND}" --build "${normkiln_gen_build}" --parallel ${cores} --target normkiln-gen
  BYPRODUCTS "${normkiln_gen}"
  COMMENT "Bringing normkiln-gen up to date for this machine" VERBATIM)
