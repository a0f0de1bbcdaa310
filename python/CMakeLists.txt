# The Python package. A wheel installs the component `wheel`; a plain build leaves an importable one in build/python.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python3_Development.Module_FOUND)
  message(FATAL_ERROR "The headers of ${Python3_EXECUTABLE} are missing. Install them (Debian: python3-dev).")
endif()
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
set(patterns generators/*.cpp generators/*.h runtime/*.cpp runtime/*.h schedules/*.json)
list(TRANSFORM patterns PREPEND "${PROJECT_SOURCE_DIR}/")
file(GLOB_RECURSE of_kernels CONFIGURE_DEPENDS ${patterns})
add_custom_command(OUTPUT sources.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${of_kernels}" -DOUTPUT=sources.cpp -P "${CMAKE_CURRENT_SOURCE_DIR}/sources.cmake"
  DEPENDS sources.cmake ${of_kernels} COMMENT "Hashing the compiler's sources" VERBATIM)
set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/sources.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
Python3_add_library(normkiln_python MODULE ${sources} "${CMAKE_CURRENT_BINARY_DIR}/sources.cpp")
normkiln_internal_target(normkiln_python)
target_compile_definitions(normkiln_python PRIVATE Py_LIMITED_API=0x030b0000)
target_link_libraries(normkiln_python PRIVATE normkiln_runtime Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(normkiln_python normkiln_shared)
set(package "${CMAKE_CURRENT_BINARY_DIR}/normkiln")
set_target_properties(normkiln_python PROPERTIES
  OUTPUT_NAME _native SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY "$<1:${package}>"
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_link_options(normkiln_python PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS normkiln_python LIBRARY DESTINATION "${SKBUILD_PLATLIB_DIR}/normkiln" COMPONENT wheel EXCLUDE_FROM_ALL)

file(MAKE_DIRECTORY "${package}/prefix/lib")
file(CREATE_LINK "${PROJECT_BINARY_DIR}/lib/libnormkiln_shared.so" "${package}/prefix/lib/libnormkiln_shared.so" SYMBOLIC)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/normkiln" normkiln/*.py* normkiln/torch)
foreach(entry IN LISTS entries ITEMS py.typed)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/normkiln/${entry}" "${package}/${entry}" SYMBOLIC)
endforeach()
