set(untimed document.cpp jobs.cpp journal.cpp output.cpp pack.cpp rewrite.cpp tune.cpp run/modules.cpp
            search/search.cpp search/tune_job.cpp)
add_library(normkiln_tuner STATIC run/runner.cpp run/runner_gpu.cpp search/rounds.cpp
                                  ../bench/gpu_race.cpp ../bench/race.cpp ${untimed})
normkiln_internal_target(normkiln_tuner)
target_link_libraries(normkiln_tuner PUBLIC normkiln_verify)
# By flag and not by path, so that the command shares the OpenMP runtime that comes with oneDNN.
target_compile_options(normkiln_tuner PUBLIC ${OpenMP_CXX_FLAGS})
target_link_options(normkiln_tuner PUBLIC ${OpenMP_CXX_FLAGS})

# Compiling nlohmann_json takes most of the time, so its users are compiled as one.
set_target_properties(normkiln_tuner PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${untimed} PROPERTIES UNITY_GROUP untimed)
target_compile_options(normkiln_tuner PRIVATE -O1)  # unoptimised, 4096 shapes take seconds to group
set_source_files_properties(run/runner.cpp ../bench/gpu_race.cpp ../bench/race.cpp PROPERTIES COMPILE_OPTIONS -O3)
