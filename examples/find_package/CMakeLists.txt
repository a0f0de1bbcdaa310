# Generates a library with the installed package:  cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(find_package_example LANGUAGES C)

find_package(normkiln REQUIRED)
normkiln_add_library(my_norms SCHEDULES ../common/my_norms.json DTYPES f32 PASSES forward
                     TARGETS x86-baseline x86-avx2 arm-neon)

add_executable(example ../common/main.c)
target_link_libraries(example PRIVATE my_norms)
