set(runtime_sources
  check_memory.cpp columns.cpp describe.cpp error.cpp execute.cpp machine.cpp matrix.cpp passes.cpp row_runner.cpp
  select.cpp)

# Compiled as one unit, since inlining across the files takes time off every call. Without exceptions or RTTI it needs
# nothing from the C++ library, so a C compiler can link it.
function(normkiln_add_runtime target)
  list(TRANSFORM runtime_sources PREPEND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/")
  add_library(${target} OBJECT ${runtime_sources})
  normkiln_internal_target(${target})
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

normkiln_add_runtime(normkiln_runtime)
