find_package(nlohmann_json 3.11 REQUIRED)
normkiln_add_tests(tool_tests)
target_link_libraries(tool_tests PRIVATE normkiln_verify normkiln nlohmann_json::nlohmann_json)
add_dependencies(tool_tests normkiln_command normkiln-gen)
target_compile_definitions(tool_tests PRIVATE
  NORMKILN_GEN="$<TARGET_FILE:normkiln-gen>" NORMKILN_COMMAND="$<TARGET_FILE:normkiln_command>" NORMKILN_LIBRARY="$<TARGET_FILE:normkiln>")

get_target_property(libraries normkiln_command LINK_LIBRARIES)
if(NOT DNNL::dnnl IN_LIST libraries)
  normkiln_lacks_tool(bench_beside_onednn oneDNN)
endif()

_normkiln_targets_of(targets X86)
list(GET targets 0 lowest)
normkiln_add_library(narrow_kernels TARGETS ${lowest} DTYPES f32 OPS layer_norm PASSES forward)
normkiln_add_command(narrow_command narrow_kernels)
add_test(NAME narrowed_check COMMAND narrow_command check)
add_test(NAME narrowed_refusal COMMAND narrow_command explain --shape 4x8 --dtype bf16)
set_tests_properties(narrowed_refusal PROPERTIES PASS_REGULAR_EXPRESSION "built without forward kernels for bf16")
