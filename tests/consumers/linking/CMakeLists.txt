cmake_minimum_required(VERSION 3.25)
project(linking LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Wconversion -Wshadow -Wpedantic -Werror)
find_package(normkiln REQUIRED)

# Unoptimised and with default visibility, so that the C++ interface's inline functions are real, shared symbols.
foreach(dtype f32 f64)
  normkiln_add_library(only_${dtype} TARGETS x86-baseline DTYPES ${dtype} PASSES forward)
  add_library(plugin_${dtype} SHARED plugin.cpp)
  target_compile_definitions(plugin_${dtype} PRIVATE PLUGIN=status_in_${dtype}_plugin)
  target_link_libraries(plugin_${dtype} PRIVATE only_${dtype})
endforeach()
add_executable(two_shared_objects two_shared_objects.cpp)
target_link_libraries(two_shared_objects PRIVATE plugin_f32 plugin_f64)

add_executable(two_libraries EXCLUDE_FROM_ALL ../../../examples/common/main.c)
target_link_libraries(two_libraries PRIVATE only_f32 normkiln::normkiln)
target_link_options(two_libraries PRIVATE -fuse-ld=gold)  # which ignores the fingerprints

add_executable(write_halide_library write_halide_library.cpp)
find_library(halide Halide PATHS "${HALIDE_ROOT}/lib64" "${HALIDE_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
target_include_directories(write_halide_library SYSTEM PRIVATE "${HALIDE_ROOT}/include")
target_link_libraries(write_halide_library PRIVATE "${halide}")
add_custom_command(OUTPUT ramp.a COMMAND write_halide_library)
add_executable(beside_halide beside_halide.cpp ramp.a)
target_include_directories(beside_halide SYSTEM PRIVATE "${HALIDE_ROOT}/include")
target_link_libraries(beside_halide PRIVATE normkiln::normkiln "${CMAKE_CURRENT_BINARY_DIR}/ramp.a")
