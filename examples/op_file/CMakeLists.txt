# Compiles an op file and calls it from C:  cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(op_file_example LANGUAGES C)

find_package(normkiln REQUIRED)
normkiln_add_library(mine OP_FILES my_op.json DTYPES f32 TARGETS ${TARGETS})  # without -DTARGETS, all of them

add_executable(example main.c)
target_link_libraries(example PRIVATE mine)
