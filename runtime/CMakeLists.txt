# Compiled as one unit, since inlining across the files takes time off every call. Without exceptions or RTTI it needs
# nothing from the C++ library, so a C compiler can link it.
add_library(normkiln_runtime OBJECT
  check_memory.cpp columns.cpp describe.cpp error.cpp execute.cpp machine.cpp matrix.cpp passes.cpp row_runner.cpp
  select.cpp)
normkiln_internal_target(normkiln_runtime)
target_compile_options(normkiln_runtime PRIVATE -O2 -fno-exceptions -fno-rtti)
set_target_properties(normkiln_runtime PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
