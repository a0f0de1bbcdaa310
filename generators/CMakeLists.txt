include(${PROJECT_SOURCE_DIR}/cmake/compiler_dependencies.cmake)

# Apart from the compiler, so that the tests of the format need no Halide.
add_library(normkiln_schedules STATIC json_file.cpp kernel_list.cpp schedule_file.cpp)
normkiln_internal_target(normkiln_schedules)
target_link_libraries(normkiln_schedules PUBLIC nlohmann_json::nlohmann_json PRIVATE normkiln::LLVM)

add_executable(normkiln-gen
  conversions.cpp cpu_kernel.cpp cpu_rows.cpp layer_norm.cpp library.cpp llvm_stage.cpp machine_code.cpp main.cpp
  markers.cpp processes.cpp shuffles.cpp support_kernels.cpp table.cpp)
normkiln_internal_target(normkiln-gen)
target_link_libraries(normkiln-gen PRIVATE normkiln_schedules normkiln::Halide normkiln::LLVM CLI11::CLI11)

# The compiler's time is spent inside Halide and LLVM, so optimising its own code would only slow the build.
target_compile_options(normkiln_schedules PRIVATE -O0)
target_compile_options(normkiln-gen PRIVATE -O0)
