# A libcuda.so.1 that interprets PTX. It has a folder to itself, so that LD_LIBRARY_PATH selects nothing else.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test.cpp$")
add_library(stand_in_driver SHARED ${sources})
normkiln_internal_target(stand_in_driver)
set_target_properties(stand_in_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "$<1:${PROJECT_BINARY_DIR}/stand_in>"
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_options(stand_in_driver PRIVATE -O2 -fpeel-loops -march=native -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math)
# Like the real driver, it stays loaded after dlclose.
target_link_options(stand_in_driver PRIVATE LINKER:-z,nodelete)

normkiln_add_tests(stand_in_tests)
target_link_libraries(stand_in_tests PRIVATE stand_in_driver ${CMAKE_DL_LIBS})
