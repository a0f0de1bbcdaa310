# The reference and the checks, which the command, the tests and the demo share. Fusing would change the seeded inputs
# from one architecture to the next.
file(GLOB sources CONFIGURE_DEPENDS verify/*.cpp)
add_library(normkiln_verify STATIC ${sources})
normkiln_internal_target(normkiln_verify)
target_compile_options(normkiln_verify PRIVATE -ffp-contract=off)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS bench/shapes.json)
file(READ bench/shapes.json shapes)
file(CONFIGURE OUTPUT shapes_json.h CONTENT "constexpr const char *kShapesJson = R\"json(@shapes@)json\";\n" @ONLY)

add_subdirectory(tune)

add_library(normkiln_subcommands OBJECT bench/bench.cpp cli/inspect.cpp cli/main.cpp cli/tune_flags.cpp)
normkiln_internal_target(normkiln_subcommands)
target_include_directories(normkiln_subcommands PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(normkiln_subcommands PRIVATE NORMKILN_VERSION="${PROJECT_VERSION}")
target_link_libraries(normkiln_subcommands PRIVATE CLI11::CLI11 PUBLIC normkiln_tuner)
set_source_files_properties(bench/bench.cpp PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(cli/main.cpp cli/tune_flags.cpp PROPERTIES COMPILE_OPTIONS -O0)

function(normkiln_add_command target peer)
  add_executable(${target} ${peer})
  normkiln_internal_target(${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME normkiln)
  target_link_libraries(${target} PRIVATE normkiln_subcommands normkiln_verify normkiln)
endfunction()

set(NORMKILN_ONEDNN_ROOT "" CACHE PATH "A prefix with oneDNN 3, for `normkiln bench` to compare with")
set(onednn_root "${NORMKILN_ONEDNN_ROOT}")
if(NOT onednn_root AND EXISTS "${PROJECT_SOURCE_DIR}/.deps/onednn/lib/libdnnl.so" AND NOT CMAKE_CROSSCOMPILING)
  set(onednn_root "${PROJECT_SOURCE_DIR}/.deps/onednn")  # from `scripts/setup onednn`
endif()
if(onednn_root)
  unset(dnnl_DIR CACHE)
  find_package(dnnl 3 REQUIRED CONFIG PATHS "${onednn_root}" NO_DEFAULT_PATH)
  normkiln_add_command(normkiln_command bench/onednn.cpp)
  target_link_libraries(normkiln_command PRIVATE DNNL::dnnl)
  # conda-forge's oneDNN needs the newer C++ library beside it, which the loader finds and the linker does not.
  target_link_options(normkiln_command PRIVATE LINKER:--allow-shlib-undefined)
else()
  normkiln_add_command(normkiln_command bench/onednn_absent.cpp)
endif()

# The installed command leaves oneDNN out and holds GCC's libraries, so that it can be copied to any machine.
if(NORMKILN_INSTALL)
  normkiln_add_command(normkiln_portable_command bench/onednn_absent.cpp)
  set_target_properties(normkiln_portable_command PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_link_libraries(normkiln_portable_command PRIVATE -l:libgomp.a)
    target_link_options(normkiln_portable_command PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed)
  endif()
  install(TARGETS normkiln_portable_command DESTINATION bin)
endif()
