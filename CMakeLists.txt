cmake_minimum_required(VERSION 3.25)

file(STRINGS runtime/include/normkiln/normkiln.h version REGEX "^#define NORMKILN_VERSION_")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
project(normkiln VERSION ${version} DESCRIPTION "A kernel compiler for LayerNorm" LANGUAGES C CXX)

set_property(GLOBAL PROPERTY NORMKILN_SCHEDULES_DIR "${PROJECT_SOURCE_DIR}/schedules")
set_property(GLOBAL PROPERTY NORMKILN_SOURCES_DIR "${PROJECT_SOURCE_DIR}")
set_property(GLOBAL PROPERTY NORMKILN_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/runtime/include")
include(cmake/NormkilnAddLibrary.cmake)
_normkiln_targets_of(all_targets .*)
list(JOIN all_targets ", " all_targets)

option(NORMKILN_BUILD_TOOLS "Build the normkiln command" ${PROJECT_IS_TOP_LEVEL})
option(NORMKILN_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(NORMKILN_BUILD_PYTHON "Build the Python package" OFF)
option(NORMKILN_ALL_TESTS "Also test under sanitizers, under emulation and from other projects" OFF)
option(NORMKILN_INSTALL "Add the rules for cmake --install" ${PROJECT_IS_TOP_LEVEL})
option(NORMKILN_CUDA "Give CUDA kernels to libraries that name no targets; this needs no CUDA toolkit" ON)
set(NORMKILN_TARGETS "" CACHE STRING "Only these of ${all_targets}")
set(NORMKILN_DTYPES "" CACHE STRING "Only these of f32, f16, bf16 and f64")
set(NORMKILN_OPS "" CACHE STRING "Only these of layer_norm, rms_norm and the op files in ops/")
set(NORMKILN_PASSES "" CACHE STRING "Only these of forward and backward")
set(NORMKILN_CUDA_ARCH "" CACHE STRING "Add machine code for these GPUs, such as sm_90; this needs ptxas")
set(NORMKILN_SCHEDULES "" CACHE STRING "Your own schedule files, whose kernels come before the shipped ones")
set(NORMKILN_GEN "" CACHE FILEPATH "An existing normkiln-gen of this version, so that none is built")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  add_compile_options(-Wall -Wextra)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/bin>")
  set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
endif()

# For every target that sees the project's private headers.
function(normkiln_internal_target target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE "${normkiln_SOURCE_DIR}" "${normkiln_SOURCE_DIR}/runtime/include")
  _normkiln_define_abi_hash(${target})
endfunction()

# This rule comes before all others. scripts/demo, for one, builds only a part.
if(NORMKILN_INSTALL AND PROJECT_IS_TOP_LEVEL AND NOT SKBUILD AND NOT NORMKILN_COMPILER_ONLY)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  install(CODE "execute_process(COMMAND [[${CMAKE_COMMAND}]] --build [[${PROJECT_BINARY_DIR}]] --parallel ${cores}
                --config \"\${CMAKE_INSTALL_CONFIG_NAME}\" --target normkiln_installed COMMAND_ERROR_IS_FATAL ANY)")
endif()

# The compiler. cmake/host_compiler.cmake configures this project again with NORMKILN_COMPILER_ONLY.
if(NORMKILN_GEN)
  set(normkiln_gen "${NORMKILN_GEN}")
elseif(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(generators)
  set(normkiln_gen "${PROJECT_BINARY_DIR}/bin/normkiln-gen")
else()
  include(cmake/host_compiler.cmake)
endif()
if(NORMKILN_COMPILER_ONLY)
  return()
endif()

# Both wheels hold the kernels, and pip builds each in a temporary folder.
if(SKBUILD AND NOT DEFINED ENV{NORMKILN_CACHE_DIR})
  set(NORMKILN_CACHE_DIR "${PROJECT_SOURCE_DIR}/build/normkiln-cache" CACHE PATH "Keeps compiled kernels")
endif()

# The library, made as users make theirs.
set_property(GLOBAL PROPERTY NORMKILN_GEN "${normkiln_gen}")
if(NOT NORMKILN_GEN)
  set_property(GLOBAL PROPERTY NORMKILN_GEN_TARGET normkiln-gen)
endif()
normkiln_add_library(normkiln SCHEDULES ${NORMKILN_SCHEDULES} WITH_DEFAULTS OPS ${NORMKILN_OPS}
                     TARGETS ${NORMKILN_TARGETS} DTYPES ${NORMKILN_DTYPES} PASSES ${NORMKILN_PASSES}
                     CUDA_ARCH ${NORMKILN_CUDA_ARCH})
add_library(normkiln::normkiln ALIAS normkiln)

if(PROJECT_IS_TOP_LEVEL)
  add_custom_target(normkiln_layers ALL
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -P "${PROJECT_SOURCE_DIR}/cmake/layers.cmake"
    COMMENT "Checking that dependencies run one way" VERBATIM)
  add_dependencies(normkiln normkiln_layers)
endif()

if(PROJECT_IS_TOP_LEVEL OR NORMKILN_INSTALL)
  # What normkiln-gen looks for beside itself, so that it works in the build folder as it does when installed.
  set(normkiln_runtime_object "${PROJECT_BINARY_DIR}/lib/normkiln/runtime.o")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/normkiln" "${PROJECT_BINARY_DIR}/lib/normkiln")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/schedules" "${PROJECT_BINARY_DIR}/share/normkiln/schedules" SYMBOLIC)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/ops" "${PROJECT_BINARY_DIR}/share/normkiln/ops" SYMBOLIC)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/runtime/include" "${PROJECT_BINARY_DIR}/include" SYMBOLIC)
  # Its libraries need only the runtime's entry points, and are a fifth smaller without the other symbols.
  _normkiln_add_runtime(normkiln_closed_runtime)
  target_compile_definitions(normkiln_closed_runtime PRIVATE NORMKILN_SMALL_RUNTIME)
  target_compile_options(normkiln_closed_runtime PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fwhole-program;-fno-reorder-functions;-fno-merge-constants;-fno-tree-pre;-fno-code-hoisting;-freorder-blocks-algorithm=simple;-falign-jumps=1;-falign-functions=1;-falign-loops=1>")
  add_custom_command(OUTPUT "${normkiln_runtime_object}"
    COMMAND "${CMAKE_LINKER}" -r -x -o "${normkiln_runtime_object}" "$<TARGET_OBJECTS:normkiln_closed_runtime>"
    DEPENDS normkiln_closed_runtime "$<TARGET_OBJECTS:normkiln_closed_runtime>" VERBATIM)
  add_custom_target(normkiln_runtime_object DEPENDS "${normkiln_runtime_object}")
  add_dependencies(normkiln normkiln_runtime_object)
else()
  set_target_properties(normkiln PROPERTIES EXCLUDE_FROM_ALL ON)  # built only for a project that links it
endif()

if(NORMKILN_INSTALL OR NORMKILN_BUILD_PYTHON)
  include(cmake/shared_library.cmake)
endif()
if(NORMKILN_BUILD_TOOLS OR NORMKILN_BUILD_TESTS)
  add_subdirectory(tools)
endif()
if(NORMKILN_DEMO_TARGET)
  include(cmake/demo.cmake)
endif()
if(NORMKILN_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(NORMKILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(NORMKILN_BUILD_PYTHON)
    add_subdirectory(tests/python)
  endif()
  # The tests' own builds share this one's kernels, and their objects.
  _normkiln_cache_folder(cache)
  file(CONFIGURE OUTPUT CTestCustom.cmake @ONLY CONTENT "set(ENV{NORMKILN_CACHE_DIR} [[@cache@]])
set(ENV{CMAKE_CXX_COMPILER_LAUNCHER} [[@PROJECT_SOURCE_DIR@/scripts/cached-compile]])\n")
endif()
if(NORMKILN_INSTALL)
  include(cmake/install.cmake)
endif()
if(SKBUILD)
  include(cmake/wheels.cmake)
endif()
