find_package(nlohmann_json 3.11 REQUIRED)

# The reference and the checks, which the command, the tests and the demo share. Fusing would change the seeded inputs
# from one architecture to the next.
file(GLOB sources CONFIGURE_DEPENDS verify/*.cpp os/*.cpp)
if(NOT TARGET normkiln_parser)
  add_subdirectory(../generators/spec ../generators/spec)
endif()
add_library(normkiln_verify STATIC ${sources} $<TARGET_OBJECTS:normkiln_parser>)
normkiln_internal_target(normkiln_verify)
set_target_properties(normkiln_verify PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(normkiln_verify PRIVATE -ffp-contract=off)
target_link_libraries(normkiln_verify PUBLIC nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

find_package(CLI11 2.1 REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS bench/shapes.json)
file(READ bench/shapes.json shapes)
file(CONFIGURE OUTPUT shapes_json.h CONTENT "constexpr const char *kShapesJson = R\"json(@shapes@)json\";\n" @ONLY)

add_subdirectory(tune)

# The tuner's library holds the parts of bench/ that it shares.
file(GLOB cli CONFIGURE_DEPENDS cli/*.cpp)
file(GLOB bench CONFIGURE_DEPENDS bench/*.cpp)
list(FILTER bench EXCLUDE REGEX "/onednn[^/]*$")
get_target_property(shared normkiln_tuner SOURCES)
foreach(file IN LISTS shared)
  cmake_path(ABSOLUTE_PATH file BASE_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/tune" NORMALIZE)
  list(REMOVE_ITEM bench "${file}")
endforeach()
add_library(normkiln_subcommands OBJECT ${bench} ${cli})
normkiln_internal_target(normkiln_subcommands)
target_include_directories(normkiln_subcommands PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_definitions(normkiln_subcommands PRIVATE NORMKILN_VERSION="${PROJECT_VERSION}")
target_link_libraries(normkiln_subcommands PRIVATE CLI11::CLI11 PUBLIC normkiln_tuner)
set_target_properties(normkiln_subcommands PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${cli} PROPERTIES UNITY_GROUP cli)
target_compile_options(normkiln_subcommands PRIVATE -O0)
set_source_files_properties(${bench} PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(bench/loop_source.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_library(normkiln_no_peer OBJECT bench/onednn_absent.cpp)
normkiln_internal_target(normkiln_no_peer)
target_link_libraries(normkiln_no_peer PRIVATE nlohmann_json::nlohmann_json)

# The command, with the kernels of a library. A third argument is the source of a peer.
function(normkiln_add_command target library)
  add_executable(${target} ${ARGN})
  normkiln_internal_target(${target})
  if(NOT ARGN)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:normkiln_no_peer>)
  endif()
  target_link_libraries(${target} PRIVATE normkiln_subcommands normkiln_verify ${library})
endfunction()

set(NORMKILN_ONEDNN_ROOT "" CACHE PATH "A prefix with oneDNN 3, for `normkiln bench` to compare with")
set(onednn_root "${NORMKILN_ONEDNN_ROOT}")
if(NOT onednn_root AND EXISTS "${PROJECT_SOURCE_DIR}/.deps/onednn/lib/libdnnl.so" AND NOT CMAKE_CROSSCOMPILING)
  file(REAL_PATH "${PROJECT_SOURCE_DIR}/.deps/onednn" onednn_root)  # from `scripts/setup onednn`
endif()
if(onednn_root)
  unset(dnnl_DIR CACHE)
  find_package(dnnl 3 REQUIRED CONFIG PATHS "${onednn_root}" NO_DEFAULT_PATH)
  normkiln_add_command(normkiln_command normkiln bench/onednn.cpp)
  target_link_libraries(normkiln_command PRIVATE DNNL::dnnl)
  # conda-forge's oneDNN needs the newer C++ library beside it, which the loader finds and the linker does not.
  target_link_options(normkiln_command PRIVATE LINKER:--allow-shlib-undefined)
else()
  normkiln_add_command(normkiln_command normkiln)
endif()
set_target_properties(normkiln_command PROPERTIES OUTPUT_NAME normkiln)

# An installed command leaves oneDNN out and holds GCC's libraries, so that it can be copied to any machine.
function(normkiln_add_installed_command target folder)
  normkiln_add_command(${target} "${ARGN}")
  set_target_properties(${target} PROPERTIES OUTPUT_NAME normkiln RUNTIME_OUTPUT_DIRECTORY "${folder}")
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    target_link_libraries(${target} PRIVATE -l:libgomp.a)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed)
  endif()
endfunction()

if(NORMKILN_INSTALL)
  normkiln_add_installed_command(normkiln_portable_command "${CMAKE_CURRENT_BINARY_DIR}" normkiln)
  install(TARGETS normkiln_portable_command DESTINATION bin COMPONENT folder)
endif()

# The wheel's command takes the kernels from the shared library: in a pack, or in the prefix. The older kind of path comes
# before LD_LIBRARY_PATH, which may lead to another normkiln.
if(SKBUILD)
  normkiln_add_installed_command(normkiln_wheel_command "${CMAKE_CURRENT_BINARY_DIR}/wheel" normkiln_runtime normkiln_shared)
  set_target_properties(normkiln_wheel_command PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib")
  target_link_options(normkiln_wheel_command PRIVATE LINKER:--disable-new-dtags)
  install(TARGETS normkiln_wheel_command DESTINATION bin COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
