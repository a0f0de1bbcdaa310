# An op with an "either" input, through its generated header.
normkiln_add_library(either_ops OP_FILES add_norm.json DTYPES bf16 TARGETS ${runnable_targets})
normkiln_add_tests(either_tests)
target_link_libraries(either_tests PRIVATE normkiln_verify either_ops)

if(NORMKILN_CUDA)
  add_test(NAME cuda_either_tests COMMAND either_tests --gtest_brief=1 --gtest_filter=*/cuda)
  normkiln_use_stand_in(cuda_either_tests)
endif()
