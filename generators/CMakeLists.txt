include(${PROJECT_SOURCE_DIR}/cmake/compiler_dependencies.cmake)

file(GLOB spec CONFIGURE_DEPENDS spec/*.cpp)
file(GLOB sources CONFIGURE_DEPENDS algorithm/*.cpp cpu/*.cpp cuda/*.cpp ir/*.cpp output/*.cpp)

# Apart from the compiler, so that the tests of the format need no Halide.
add_library(normkiln_schedules STATIC ${spec})
normkiln_internal_target(normkiln_schedules)
target_link_libraries(normkiln_schedules PUBLIC nlohmann_json::nlohmann_json)

add_executable(normkiln-gen main.cpp ${sources})
normkiln_internal_target(normkiln-gen)
target_link_libraries(normkiln-gen PRIVATE normkiln_schedules normkiln::Halide normkiln::LLVM CLI11::CLI11)
target_compile_definitions(normkiln-gen PRIVATE NORMKILN_VERSION="${PROJECT_VERSION}")

# The compiler's time is spent inside Halide and LLVM, so optimising its own code would only slow the build.
target_compile_options(normkiln_schedules PRIVATE -O0)
target_compile_options(normkiln-gen PRIVATE -O0)
target_precompile_headers(normkiln-gen PRIVATE <Halide.h>)

# Halide comes along, since it was fetched into the build folder. LLVM is the system's.
if(NORMKILN_INSTALL)
  get_target_property(llvm_library normkiln::LLVM IMPORTED_LOCATION)
  cmake_path(GET llvm_library PARENT_PATH llvm_folder)
  set_target_properties(normkiln-gen PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/normkiln;${llvm_folder}")
  install(TARGETS normkiln-gen DESTINATION bin)
  install(IMPORTED_RUNTIME_ARTIFACTS normkiln::Halide DESTINATION lib/normkiln)
  install(FILES "${halide_root}/share/doc/Halide/LICENSE.txt" DESTINATION share/doc/normkiln RENAME Halide-LICENSE.txt OPTIONAL)
endif()
