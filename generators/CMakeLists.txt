include(${PROJECT_SOURCE_DIR}/cmake/compiler_dependencies.cmake)

add_subdirectory(spec)

add_executable(normkiln-gen back_ends.cpp)
target_link_libraries(normkiln-gen PRIVATE normkiln_parser normkiln::Halide normkiln::LLVM)

file(RELATIVE_PATH relative_halide_root "${CMAKE_BINARY_DIR}" "${halide_root}")  # as ccache passes it on

# Each folder is compiled as one unit, since the headers of Halide and LLVM take most of the time.
foreach(folder . algorithm ir cpu cuda output ../tools/os)
  cmake_path(GET folder FILENAME part)
  string(REPLACE . main part normkiln_gen_${part})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${part} OBJECT ${sources})
  set_target_properties(${part} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  normkiln_internal_target(${part})
  target_link_libraries(${part} PRIVATE nlohmann_json::nlohmann_json normkiln::Halide normkiln::LLVM)
  # The compiler's time is spent inside Halide and LLVM, so optimising its own code would only slow the build. Halide's
  # assertions name its header, which may lie in the build folder.
  target_compile_options(${part} PRIVATE -O0 "-fmacro-prefix-map=${halide_root}=halide"
                         "-fmacro-prefix-map=${relative_halide_root}=halide")
  target_link_libraries(normkiln-gen PRIVATE ${part})
endforeach()
target_compile_options(normkiln_gen_ir PRIVATE -O1)  # the exception: it visits every node of every kernel
target_link_libraries(normkiln_gen_main PRIVATE CLI11::CLI11)
foreach(part normkiln_gen_main normkiln_gen_output)
  target_compile_definitions(${part} PRIVATE NORMKILN_VERSION="${PROJECT_VERSION}")
endforeach()
set_source_files_properties(output/packed_ptx.cpp PROPERTIES COMPILE_OPTIONS -O2)  # it sees 30 MB
set_source_files_properties(output/symbols.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # <elf.h> clashes with LLVM's ELF

# The kernel cache knows a back end by its objects, so an edit that changes none of them compiles no kernel again.
set(shared $<TARGET_OBJECTS:normkiln_gen_algorithm> $<TARGET_OBJECTS:normkiln_gen_ir>)
if(NORMKILN_STATIC_LLVM)
  list(FILTER llvm_libraries INCLUDE REGEX "[.]a$")
  list(APPEND shared ${llvm_libraries})
endif()
add_custom_command(OUTPUT back_ends.cpp
  COMMAND "${CMAKE_COMMAND}" "-DSHARED=${shared}" "-DCPU=$<TARGET_OBJECTS:normkiln_gen_cpu>"
          "-DCUDA=$<TARGET_OBJECTS:normkiln_gen_cuda>" -DOUTPUT=back_ends.cpp -P "${CMAKE_CURRENT_SOURCE_DIR}/back_ends.cmake"
  DEPENDS back_ends.cmake ${shared} $<TARGET_OBJECTS:normkiln_gen_cpu> $<TARGET_OBJECTS:normkiln_gen_cuda>
          normkiln_gen_algorithm normkiln_gen_ir normkiln_gen_cpu normkiln_gen_cuda
  COMMENT "Hashing the back ends" VERBATIM)

# Halide and LLVM would call these unoptimised copies of their templates in place of their own, and run a tenth slower.
file(CONFIGURE OUTPUT hidden.map CONTENT "{ local: _ZNSt*; _ZNKSt*; _ZSt*; _ZN9__gnu_cxx*; _ZN6Halide*; _ZNK6Halide*; };")
target_link_options(normkiln-gen PRIVATE "-Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/hidden.map")
# They also run faster with mimalloc. A compiler that must stand alone goes without.
find_library(NORMKILN_MIMALLOC mimalloc)
if(NORMKILN_MIMALLOC AND NOT NORMKILN_STATIC_LLVM)
  cmake_path(GET NORMKILN_MIMALLOC PARENT_PATH mimalloc_folder)
  target_link_libraries(normkiln-gen PRIVATE "${NORMKILN_MIMALLOC}")
endif()

# Halide comes along, since it was fetched into the build folder. A shared LLVM and mimalloc stay where they are.
if(NORMKILN_INSTALL)
  set_property(TARGET normkiln-gen PROPERTY INSTALL_RPATH "$ORIGIN/../lib/normkiln" ${llvm_run_path} ${mimalloc_folder})
  install(TARGETS normkiln-gen DESTINATION bin COMPONENT compiler)
  install(IMPORTED_RUNTIME_ARTIFACTS normkiln::Halide DESTINATION lib/normkiln COMPONENT compiler)
  install(FILES "${halide_root}/share/doc/Halide/LICENSE.txt" DESTINATION share/doc/normkiln RENAME Halide-LICENSE.txt
          COMPONENT compiler OPTIONAL)
  if(NORMKILN_LICENSES)  # from scripts/release
    install(DIRECTORY "${NORMKILN_LICENSES}" DESTINATION share/doc/normkiln COMPONENT compiler)
  endif()
endif()
