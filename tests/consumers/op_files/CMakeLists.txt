cmake_minimum_required(VERSION 3.25)
project(op_files LANGUAGES C)
find_package(normkiln REQUIRED)

set(LIBRARY normkiln::normkiln CACHE STRING "The target to link")
add_executable(one_op one_op.c)
target_link_libraries(one_op PRIVATE ${LIBRARY})
