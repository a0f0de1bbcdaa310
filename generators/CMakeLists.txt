include(${PROJECT_SOURCE_DIR}/cmake/compiler_dependencies.cmake)

add_subdirectory(spec)

# Each folder is compiled as one unit, since the headers of Halide and LLVM take most of the time.
add_executable(normkiln-gen)
set_target_properties(normkiln-gen PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
foreach(folder . algorithm ir cpu cuda output ../tools/os)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(normkiln-gen PRIVATE ${sources})
  cmake_path(GET folder FILENAME group)
  string(REPLACE . main group ${group})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
normkiln_internal_target(normkiln-gen)
target_link_libraries(normkiln-gen PRIVATE normkiln_parser normkiln::Halide normkiln::LLVM CLI11::CLI11)
target_compile_definitions(normkiln-gen PRIVATE NORMKILN_VERSION="${PROJECT_VERSION}")

# The compiler's time is spent inside Halide and LLVM, so optimising its own code would only slow the build.
target_compile_options(normkiln-gen PRIVATE -O0)
set_source_files_properties(output/packed_ptx.cpp PROPERTIES COMPILE_OPTIONS -O2)  # but for this, which sees 30 MB
# Halide and LLVM would call these unoptimised copies of their templates in place of their own, and run a tenth slower.
file(CONFIGURE OUTPUT hidden.map CONTENT "{ local: _ZNSt*; _ZNKSt*; _ZSt*; _ZN9__gnu_cxx*; _ZN6Halide*; _ZNK6Halide*; };")
target_link_options(normkiln-gen PRIVATE "-Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/hidden.map")
# They also run faster with mimalloc. A compiler that must stand alone goes without.
find_library(NORMKILN_MIMALLOC mimalloc)
if(NORMKILN_MIMALLOC AND NOT NORMKILN_STATIC_LLVM)
  cmake_path(GET NORMKILN_MIMALLOC PARENT_PATH mimalloc_folder)
  target_link_libraries(normkiln-gen PRIVATE "${NORMKILN_MIMALLOC}")
endif()

# Halide's assertions name its header, which may lie in the build folder.
target_compile_options(normkiln-gen PRIVATE "-fmacro-prefix-map=${halide_root}=halide")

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
