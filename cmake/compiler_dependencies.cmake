# What normkiln-gen is built from: normkiln::Halide, normkiln::LLVM, nlohmann_json and CLI11.

find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)

function(normkiln_read_macro result file name)
  file(STRINGS "${file}" line REGEX "^#define ${name} +[0-9]" LIMIT_COUNT 1)
  string(REGEX MATCH " ([0-9]+)" line "${line}")
  set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

set(versions "${PROJECT_SOURCE_DIR}/generators/ir/versions.cpp")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${versions}")
normkiln_read_macro(wanted_halide "${versions}" NORMKILN_HALIDE)
normkiln_read_macro(oldest_llvm "${versions}" NORMKILN_OLDEST_LLVM)
normkiln_read_macro(newest_llvm "${versions}" NORMKILN_NEWEST_LLVM)

# llvm-config finds LLVM without the development packages of its dependencies, which its CMake package asks for.
function(normkiln_accept_llvm result program)
  execute_process(COMMAND "${program}" --version OUTPUT_VARIABLE version)
  string(REGEX MATCH "^[0-9]+" version "${version}")
  if(NOT version OR version LESS oldest_llvm OR version GREATER newest_llvm)
    set(${result} FALSE PARENT_SCOPE)
  endif()
  set(llvm_version "${version}" PARENT_SCOPE)
endfunction()

set(takes "normkiln takes LLVM ${oldest_llvm} to ${newest_llvm}")
set(remedy "Install one (Debian: llvm-${newest_llvm}-dev), or set NORMKILN_LLVM_CONFIG.")
find_program(NORMKILN_LLVM_CONFIG NAMES llvm-config-${newest_llvm} llvm-config-${oldest_llvm} llvm-config
             VALIDATOR normkiln_accept_llvm DOC "llvm-config of LLVM ${oldest_llvm} to ${newest_llvm}")
if(NOT NORMKILN_LLVM_CONFIG)
  message(FATAL_ERROR "${takes}, and found none. ${remedy}")
endif()
set(accepted TRUE)
normkiln_accept_llvm(accepted "${NORMKILN_LLVM_CONFIG}")  # find_program trusts a path that it is given
if(NOT llvm_version)
  message(FATAL_ERROR "${takes}, but ${NORMKILN_LLVM_CONFIG} gives no version. ${remedy}")
elseif(NOT accepted)
  message(FATAL_ERROR "${takes}, but this is LLVM ${llvm_version}: ${NORMKILN_LLVM_CONFIG}. ${remedy}")
endif()
execute_process(COMMAND "${NORMKILN_LLVM_CONFIG}" --includedir OUTPUT_VARIABLE llvm_headers
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND "${NORMKILN_LLVM_CONFIG}" --link-shared --libfiles OUTPUT_VARIABLE llvm_library
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
if(NOT EXISTS "${llvm_headers}/llvm/IR/Module.h")
  message(FATAL_ERROR "LLVM's headers are not in ${llvm_headers}. Install them (Debian: llvm-22-dev).")
endif()
add_library(normkiln::LLVM SHARED IMPORTED GLOBAL)
set_target_properties(normkiln::LLVM PROPERTIES
  IMPORTED_LOCATION "${llvm_library}" INTERFACE_INCLUDE_DIRECTORIES "${llvm_headers}")

# Halide's CMake package needs CMake 3.28, so its two files are imported directly.
set(NORMKILN_HALIDE_ROOT "" CACHE PATH "Halide 21, with include/Halide.h; if empty, Halide's wheel is fetched with pip")
set(halide_root "${NORMKILN_HALIDE_ROOT}")
if(NOT halide_root)
  set(halide_wheel "${PROJECT_BINARY_DIR}/halide-21.0.0")
  set(halide_root "${halide_wheel}/halide")
  if(NOT EXISTS "${halide_wheel}")
    find_package(Python3 REQUIRED COMPONENTS Interpreter)
    message(STATUS "Fetching Halide 21.0.0 with pip")
    file(REMOVE_RECURSE "${halide_wheel}.part")
    execute_process(
      COMMAND "${Python3_EXECUTABLE}" -m pip install --quiet --no-deps --no-compile --only-binary=:all:
              --python-version 3.11 --target "${halide_wheel}.part" halide==21.0.0
      RESULT_VARIABLE failed ERROR_VARIABLE pip_errors)
    if(failed)
      message(FATAL_ERROR "pip (Debian: python3-pip) could not fetch Halide. Set NORMKILN_HALIDE_ROOT to a copy of "
                          "Halide 21 to go without it.\n${pip_errors}")
    endif()
    file(RENAME "${halide_wheel}.part" "${halide_wheel}")
  endif()
endif()
find_library(halide_library Halide PATHS "${halide_root}/lib64" "${halide_root}/lib" NO_DEFAULT_PATH NO_CACHE)
if(NOT halide_library OR NOT EXISTS "${halide_root}/include/Halide.h")
  message(FATAL_ERROR "NORMKILN_HALIDE_ROOT: ${halide_root} has no include/Halide.h and lib/libHalide.so")
endif()
normkiln_read_macro(halide_version "${halide_root}/include/Halide.h" HALIDE_VERSION_MAJOR)
if(NOT halide_version EQUAL wanted_halide)
  if(NOT halide_version)
    set(halide_version "of no stated version")
  endif()
  message(FATAL_ERROR "normkiln takes Halide ${wanted_halide}, but this is Halide ${halide_version}: ${halide_root}. "
                      "Leave NORMKILN_HALIDE_ROOT empty to fetch the right one.")
endif()
add_library(normkiln::Halide SHARED IMPORTED GLOBAL)
set_target_properties(normkiln::Halide PROPERTIES
  IMPORTED_LOCATION "${halide_library}" INTERFACE_INCLUDE_DIRECTORIES "${halide_root}/include" ROOT "${halide_root}")
