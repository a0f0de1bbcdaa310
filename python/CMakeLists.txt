# The Python package. A wheel installs the component `wheel`; a plain build leaves an importable one in build/python.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
if(NOT Python3_Development.Module_FOUND)
  message(FATAL_ERROR "The headers of ${Python3_EXECUTABLE} are missing. Install them (Debian: python3-dev).")
endif()
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
Python3_add_library(normkiln_python MODULE ${sources})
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
