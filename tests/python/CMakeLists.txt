# The Python tests, on the package of this build. They need what `scripts/setup python` installs.
if(NORMKILN_TARGETS OR NORMKILN_DTYPES OR NORMKILN_PASSES)
  return()
endif()
find_package(Python3 REQUIRED COMPONENTS Interpreter)

set(python "${Python3_EXECUTABLE}")
set(launcher "")
function(normkiln_add_python_test name)
  add_test(NAME ${name} COMMAND ${launcher} "${python}" ${ARGN} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set(environment "PYTHONPATH=${PROJECT_BINARY_DIR}/python" "NORMKILN_GEN=${normkiln_gen}"
                  "NORMKILN_COMMAND=$<TARGET_FILE:normkiln_command>" OMP_WAIT_POLICY=passive
                  "TORCHINDUCTOR_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/inductor")
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}"
                       ENVIRONMENT_MODIFICATION PYTHONDONTWRITEBYTECODE=unset:)  # or each process compiles torch anew
  if("$ENV{CI}" STREQUAL true)
    set_tests_properties(${name} PROPERTIES FAIL_REGULAR_EXPRESSION "[0-9]+ skipped|skipped=[0-9]")
  endif()
endfunction()

normkiln_add_python_test(python_tests -m pytest --quiet --ignore tests/python/test_wheel.py --ignore tests/python/test_workflows.py
                         --ignore tests/python/test_fused_blocks.py)
normkiln_add_python_test(python_workflows -m pytest --quiet tests/python/test_workflows.py  # downloads a model
                         tests/python/test_fused_blocks.py)
normkiln_add_python_test(python_wheel -m pytest --quiet tests/python/test_wheel.py)
set_tests_properties(python_tests PROPERTIES COST 800)  # the longest start first
if(TARGET normkiln::Halide)
  get_target_property(halide_root normkiln::Halide ROOT)
  set_property(TEST python_wheel APPEND PROPERTY ENVIRONMENT "NORMKILN_HALIDE_ROOT=${halide_root}" "NORMKILN_BUILT=${PROJECT_BINARY_DIR}"
               "CMAKE_CXX_COMPILER_LAUNCHER=${PROJECT_SOURCE_DIR}/tests/consumers/reuse_objects")
endif()
if(TARGET stand_in_driver AND NORMKILN_CUDA)
  set_property(TEST python_tests APPEND PROPERTY ENVIRONMENT "NORMKILN_STAND_IN=$<TARGET_FILE:stand_in_driver>")
  normkiln_add_python_test(cuda_cost tests/tools/cuda_cost_test.py)
  normkiln_add_python_test(check_gpu_script tests/tools/check_gpu_test.py)
  set_property(TEST check_gpu_script APPEND PROPERTY ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/stand_in")
endif()

if(NORMKILN_ALL_TESTS)  # `scripts/setup old-torch` installs the oldest torch that the package takes
  file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/*.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
  normkiln_add_python_test(manual tests/docs/run_page.py "${PROJECT_BINARY_DIR}/tests/consumers/moved prefix" ${pages})
  set_tests_properties(manual PROPERTIES FIXTURES_REQUIRED prefix FAIL_REGULAR_EXPRESSION "")
  set_property(TEST manual APPEND PROPERTY ENVIRONMENT "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/stand_in")

  set(python "${PROJECT_SOURCE_DIR}/.deps/old_torch/bin/python")
  # Its record knows the compiler by its source, and the environment by its packages' descriptions.
  set(launcher "${PROJECT_SOURCE_DIR}/tests/support/unless_passed" "${PROJECT_BINARY_DIR}/python/normkiln"
      "${PROJECT_BINARY_DIR}/lib/normkiln/runtime.o" pyproject.toml python tests/python generators ops schedules
      ".deps/old_torch/lib/python3.*/site-packages/*-info/METADATA" --)
  set(files patch invisible modules kernels declarations)
  list(TRANSFORM files REPLACE ".+" "tests/python/test_torch_\\0.py")
  normkiln_add_python_test(python_oldest_torch -m pytest --quiet ${files})
  set_tests_properties(python_oldest_torch PROPERTIES SKIP_RETURN_CODE 77)
endif()
