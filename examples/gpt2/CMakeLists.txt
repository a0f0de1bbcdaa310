# Links the installed library from C++:  cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.25)
project(gpt2_example LANGUAGES CXX)

if(NOT TARGET normkiln::normkiln)
  find_package(normkiln REQUIRED)
endif()
find_package(nlohmann_json REQUIRED)

add_executable(gpt2_example main.cpp)
set_target_properties(gpt2_example PROPERTIES CXX_STANDARD 17)
target_link_libraries(gpt2_example PRIVATE normkiln::normkiln nlohmann_json::nlohmann_json)
