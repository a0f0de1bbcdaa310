# Links the shipped kernels, narrowed, from a checkout:  cmake -S . -B build
cmake_minimum_required(VERSION 3.25)
project(add_subdirectory_example LANGUAGES C)

set(NORMKILN_OPS layer_norm)
set(NORMKILN_DTYPES f32)
set(NORMKILN_PASSES forward)
add_subdirectory(../.. normkiln)

add_executable(example ../common/main.c)
target_link_libraries(example PRIVATE normkiln::normkiln)
