# The reader of op files and schedules. It needs neither Halide nor LLVM, so the tools share it with the compiler, which
# may be built elsewhere and for another machine.
find_package(nlohmann_json 3.11 REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(normkiln_parser OBJECT EXCLUDE_FROM_ALL ${sources})
normkiln_internal_target(normkiln_parser)
target_compile_options(normkiln_parser PRIVATE -O0)
target_link_libraries(normkiln_parser PUBLIC nlohmann_json::nlohmann_json)
set_target_properties(normkiln_parser PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
