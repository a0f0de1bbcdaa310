# Fetches normkiln and generates a library:  cmake -S . -B build -DNORMKILN_URL=<a git URL>
cmake_minimum_required(VERSION 3.25)
project(fetch_content_example LANGUAGES C)

include(FetchContent)
FetchContent_Declare(normkiln GIT_REPOSITORY "${NORMKILN_URL}" GIT_TAG main)
FetchContent_MakeAvailable(normkiln)
normkiln_add_library(my_norms SCHEDULES ../common/my_norms.json DTYPES f32 PASSES forward
                     TARGETS x86-baseline x86-avx2 arm-neon)

add_executable(example ../common/main.c)
target_link_libraries(example PRIVATE my_norms)
