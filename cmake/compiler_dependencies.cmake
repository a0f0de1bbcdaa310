# What normkiln-gen is built from: normkiln::Halide, normkiln::LLVM, nlohmann_json and CLI11.

find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)

# LLVM has to read the bitcode of Halide's own LLVM 21. llvm-config finds it without the development packages of
# LLVM's dependencies, which its CMake package asks for.
function(normkiln_accept_llvm result program)
  execute_process(COMMAND "${program}" --version OUTPUT_VARIABLE version)
  if(NOT version VERSION_GREATER_EQUAL 21)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

find_program(NORMKILN_LLVM_CONFIG NAMES llvm-config-22 llvm-config-21 llvm-config llvm-config-23 llvm-config-24
             VALIDATOR normkiln_accept_llvm DOC "llvm-config of LLVM 21 or later")
if(NOT NORMKILN_LLVM_CONFIG)
  message(FATAL_ERROR "normkiln needs LLVM 21 or later. Install it (Debian: llvm-22-dev), or set NORMKILN_LLVM_CONFIG.")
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
add_library(normkiln::Halide SHARED IMPORTED GLOBAL)
set_target_properties(normkiln::Halide PROPERTIES
  IMPORTED_LOCATION "${halide_library}" INTERFACE_INCLUDE_DIRECTORIES "${halide_root}/include" ROOT "${halide_root}")
