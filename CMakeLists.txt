cmake_minimum_required(VERSION 3.25)
project(normkiln VERSION 0.1.0 DESCRIPTION "A kernel compiler for LayerNorm" LANGUAGES C CXX)

option(NORMKILN_BUILD_TOOLS "Build the normkiln command" ${PROJECT_IS_TOP_LEVEL})
option(NORMKILN_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(NORMKILN_SANITIZED_TESTS "Also build the runtime and its tests under ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# For every target that sees the project's private headers.
function(normkiln_internal_target target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE "${normkiln_SOURCE_DIR}" "${normkiln_SOURCE_DIR}/runtime/include")
  if(normkiln_IS_TOP_LEVEL)
    target_compile_options(${target} PRIVATE -Wall -Wextra)
  endif()
endfunction()

add_subdirectory(generators)
add_subdirectory(runtime)

file(GLOB shipped_schedules "${PROJECT_SOURCE_DIR}/schedules/x86-*.json")
add_custom_command(OUTPUT kernels.o
  COMMAND normkiln-gen --with-defaults --defaults "${PROJECT_SOURCE_DIR}/schedules" --output kernels.a
  COMMAND "${CMAKE_LINKER}" -r --whole-archive kernels.a -o kernels.o
  DEPENDS normkiln-gen ${shipped_schedules}
  BYPRODUCTS kernels.a
  COMMENT "Compiling the schedules" VERBATIM)
add_library(normkiln STATIC kernels.o $<TARGET_OBJECTS:normkiln_runtime>)
add_library(normkiln::normkiln ALIAS normkiln)
target_include_directories(normkiln INTERFACE "${PROJECT_SOURCE_DIR}/runtime/include")
target_link_libraries(normkiln INTERFACE m)

if(NORMKILN_BUILD_TOOLS OR NORMKILN_BUILD_TESTS)
  add_subdirectory(tools)
endif()
if(NORMKILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
