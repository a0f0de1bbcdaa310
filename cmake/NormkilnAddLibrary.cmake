# normkiln_add_library(<name> [OP_FILES <file>...] [SCHEDULES <file>...] [WITH_DEFAULTS] [TARGETS <target>...]
#                      [DTYPES <dtype>...] [OPS <op>...] [PASSES <pass>...] [CUDA_ARCH <sm_90>...]
#                      [LISTINGS <folder>])
#
# docs/building.md describes it. It serves the source tree and the installed package, which say where things are in
# these global properties:
#   NORMKILN_GEN, NORMKILN_GEN_TARGET   the compiler, and the target that builds it, if any
#   NORMKILN_SCHEDULES_DIR              the shipped schedules, with the folder ops beside it
#   NORMKILN_SOURCES_DIR                the folder above runtime/
#   NORMKILN_INCLUDE_DIR                the public headers

include("${CMAKE_CURRENT_LIST_DIR}/NormkilnAbi.cmake")

# A macro, since a function cannot enable a language.
macro(normkiln_add_library)
  if(NOT CMAKE_CXX_COMPILER_LOADED)
    enable_language(CXX)
  endif()
  _normkiln_add_library(${ARGV})
endmacro()

# The runtime is compiled in the user's build, so it suits any toolchain. It is one unit, since inlining across its files
# takes time off every call. Without exceptions or RTTI it needs no C++ library, so a C compiler can link it.
function(_normkiln_add_runtime target)
  get_property(root GLOBAL PROPERTY NORMKILN_SOURCES_DIR)
  get_property(headers GLOBAL PROPERTY NORMKILN_INCLUDE_DIR)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${root}/runtime/*.cpp")
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(${target} BEFORE PRIVATE "${root}" "${headers}")
  target_compile_features(${target} PRIVATE cxx_std_20)
  _normkiln_define_abi_hash(${target})
  target_compile_options(${target} PRIVATE -O2 -fno-exceptions -fno-rtti -fno-fast-math -fno-lto
                         -Wp,-U_GLIBCXX_ASSERTIONS,-U_GLIBCXX_DEBUG
                         "$<$<CXX_COMPILER_ID:GNU>:-fno-reorder-blocks-and-partition;-fno-ipa-cp;-fno-ipa-sra>"  # 12 KB
                         "$<$<NOT:$<BOOL:${normkiln_IS_TOP_LEVEL}>>:-w>")
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 INTERPROCEDURAL_OPTIMIZATION OFF CXX_SCAN_FOR_MODULES OFF
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# The kernel cache, which all libraries of a build share.
function(_normkiln_cache_folder result)
  set(NORMKILN_CACHE_DIR "$ENV{NORMKILN_CACHE_DIR}" CACHE PATH "Keeps compiled kernels; if empty, the build folder does")
  set(folder normkiln-cache)
  if(NORMKILN_CACHE_DIR)
    set(folder "${NORMKILN_CACHE_DIR}")
  endif()
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY "${CMAKE_BINARY_DIR}")
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Of the given targets, those of the architecture that is being built for; of none, all of those. One is for the CPU, and
# comes first.
function(_normkiln_choose_targets result)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
    _normkiln_targets_of(usable Arm)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
    _normkiln_targets_of(usable X86)
  else()
    message(FATAL_ERROR "normkiln has kernels for x86_64 and aarch64, but CMAKE_SYSTEM_PROCESSOR is \"${CMAKE_SYSTEM_PROCESSOR}\"")
  endif()
  _normkiln_targets_of(all .*)
  _normkiln_targets_of(gpus Gpu)
  set(chosen "")
  set(chosen_gpus "")
  string(REPLACE "," ";" given "${ARGN}")
  foreach(target IN LISTS given)
    if(target STREQUAL "native")
      if(CMAKE_CROSSCOMPILING OR NOT "x86-baseline" IN_LIST usable)
        message(FATAL_ERROR "normkiln: the target native is the x86 CPU of the machine that builds; here, name some of ${usable}")
      endif()
      list(APPEND chosen native)
    elseif(NOT target IN_LIST all)
      list(JOIN all ", " all)
      message(FATAL_ERROR "normkiln: unknown target \"${target}\"; expected ${all} or native")
    elseif(target IN_LIST usable)
      list(APPEND chosen ${target})
    elseif(target IN_LIST gpus)
      list(APPEND chosen_gpus ${target})
    endif()
  endforeach()
  if(NOT given)
    set(chosen ${usable})
    if(NORMKILN_CUDA OR NOT DEFINED NORMKILN_CUDA)
      set(chosen_gpus cuda)
    endif()
  elseif(given STREQUAL chosen_gpus)
    list(GET usable 0 chosen)
  elseif(NOT chosen)
    message(FATAL_ERROR "normkiln: none of the targets ${given} runs on ${CMAKE_SYSTEM_PROCESSOR}; add one of ${usable}")
  endif()
  list(APPEND chosen ${chosen_gpus})
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# A toolchain that names only a C compiler leaves C++ to the host's.
function(_normkiln_check_compiler target)
  set(architecture __x86_64__)
  _normkiln_targets_of(arm Arm)
  if(target IN_LIST arm)
    set(architecture __aarch64__)
  endif()
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  try_compile(suits SOURCE_FROM_CONTENT check.cpp "#include <span>\nstatic_assert(${architecture} && std::dynamic_extent);"
              NO_CACHE CXX_STANDARD 20)
  if(NOT suits)
    message(FATAL_ERROR "normkiln's runtime needs a C++20 compiler for ${CMAKE_SYSTEM_PROCESSOR}, "
                        "but CMAKE_CXX_COMPILER is ${CMAKE_CXX_COMPILER}")
  endif()
endfunction()

function(_normkiln_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg WITH_DEFAULTS LISTINGS "OP_FILES;SCHEDULES;TARGETS;DTYPES;OPS;PASSES;CUDA_ARCH")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "normkiln_add_library(${name}): unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  foreach(property GEN GEN_TARGET SCHEDULES_DIR INCLUDE_DIR)
    get_property(${property} GLOBAL PROPERTY NORMKILN_${property})
  endforeach()
  if(NOT GEN)
    message(FATAL_ERROR "normkiln_add_library(${name}): this package has no normkiln-gen; install the "
                        "normkiln-compiler wheel beside it, or set NORMKILN_GEN to one")
  elseif(NOT GEN_TARGET AND NOT (IS_ABSOLUTE "${GEN}" AND EXISTS "${GEN}"))
    message(FATAL_ERROR "NORMKILN_GEN is \"${GEN}\"; expected the full path of a normkiln-gen")
  endif()

  _normkiln_choose_targets(arg_TARGETS ${arg_TARGETS})
  set(flags --defaults "${SCHEDULES_DIR}")
  foreach(option targets dtypes ops passes)
    string(TOUPPER ${option} keyword)
    if(arg_${keyword})
      list(JOIN arg_${keyword} "," values)
      list(APPEND flags --${option} ${values})
    endif()
  endforeach()
  if(arg_CUDA_ARCH)
    find_program(NORMKILN_PTXAS ptxas HINTS ${CUDAToolkit_BIN_DIR} PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
    if(NOT NORMKILN_PTXAS)
      message(FATAL_ERROR "normkiln_add_library(${name}): CUDA_ARCH needs ptxas; install the CUDA toolkit, or set NORMKILN_PTXAS")
    endif()
    list(JOIN arg_CUDA_ARCH "," values)
    list(APPEND flags --cuda-arch ${values} --ptxas "${NORMKILN_PTXAS}")
  endif()
  if(arg_WITH_DEFAULTS)
    list(APPEND flags --with-defaults)
  endif()
  if(arg_LISTINGS)
    cmake_path(ABSOLUTE_PATH arg_LISTINGS BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
    list(APPEND flags --listings "${arg_LISTINGS}")
  endif()
  set(files "")
  foreach(file IN LISTS arg_OP_FILES arg_SCHEDULES)
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    list(APPEND files "${file}")
  endforeach()
  _normkiln_targets_of(x86 X86)
  string(REPLACE native "${x86}" shipped "${arg_TARGETS}")
  list(TRANSFORM shipped REPLACE "^cuda-.*" cuda)
  list(TRANSFORM shipped APPEND .json)
  list(TRANSFORM shipped PREPEND "${SCHEDULES_DIR}/")
  cmake_path(REPLACE_FILENAME SCHEDULES_DIR ops OUTPUT_VARIABLE ops_folder)
  file(GLOB_RECURSE shipped_ops CONFIGURE_DEPENDS "${ops_folder}/*.json")

  if(NOT TARGET normkiln_runtime)
    _normkiln_check_compiler(${arg_TARGETS})
    _normkiln_add_runtime(normkiln_runtime)
  endif()
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}.normkiln")
  set(kernels "${folder}/lib${name}.a")
  set(object "${folder}/${name}$<$<BOOL:${CMAKE_CONFIGURATION_TYPES}>:-$<CONFIG>>.o")
  file(MAKE_DIRECTORY "${folder}")
  set(header "")
  if(arg_OP_FILES)
    set(header "${folder}/include/${name}.h")
    list(APPEND flags --header "${header}")
    file(MAKE_DIRECTORY "${folder}/include")
  endif()
  _normkiln_cache_folder(cache)
  set(command "${GEN}" ${flags} --kernels-only --cache "${cache}" ${files})
  add_custom_command(OUTPUT "${kernels}" ${header}
    COMMAND ${command} --output "${kernels}"
    DEPENDS "${GEN}" ${files} ${shipped} ${shipped_ops}
    COMMENT "Compiling the kernels of ${name}" VERBATIM)
  # The runtime as an object of no language, so that a C project needs no C++ to link it. New kernels renew it, and so
  # the library.
  add_custom_command(OUTPUT "${object}"
    COMMAND "${CMAKE_LINKER}" -r -o "${object}" "$<TARGET_OBJECTS:normkiln_runtime>"
    DEPENDS "${kernels}" normkiln_runtime "$<TARGET_OBJECTS:normkiln_runtime>"
    COMMENT "Taking the runtime for ${name}" VERBATIM)

  # CMake cannot list the kernels' objects, which have to stay apart so that a program links only those that it needs.
  add_library(${name} STATIC "${object}" ${header})
  add_custom_command(TARGET ${name} POST_BUILD
    COMMAND "${CMAKE_COMMAND}" -E copy "${kernels}" "$<TARGET_FILE:${name}>"
    COMMAND "${CMAKE_AR}" qsD "$<TARGET_FILE:${name}>" "${object}" VERBATIM)
  if(header)
    target_include_directories(${name} INTERFACE "$<BUILD_INTERFACE:${folder}/include>")
  endif()
  if(GEN_TARGET)
    add_dependencies(${name} ${GEN_TARGET})
  endif()
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX NORMKILN_KERNELS "${kernels}" NORMKILN_COMMAND "${command}")
  target_include_directories(${name} SYSTEM INTERFACE "$<BUILD_INTERFACE:${INCLUDE_DIR}>" $<INSTALL_INTERFACE:include>)
  target_link_libraries(${name} INTERFACE m ${CMAKE_DL_LIBS})
  # This makes a second library with the norms clash with this one; see generators/output/table.h.
  string(REGEX REPLACE "[^A-Za-z0-9]" "_" identifier "${name}")
  target_link_options(${name} INTERFACE "LINKER:-u,normkiln_library_${identifier}")
endfunction()
