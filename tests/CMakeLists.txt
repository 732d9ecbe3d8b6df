# The C and C++ tests: a project of its own, which uses an installed distworker as any user would.
# tests/run installs one and runs them. Each test has a TIMEOUT, slow ones have the label `full`,
# and exit code 77 means skipped.

cmake_minimum_required(VERSION 3.18)
project(DistWorkerTests LANGUAGES C CXX)

find_package(DistWorker REQUIRED)
find_package(Threads REQUIRED)
enable_testing()

get_filename_component(DISTWORKER_SOURCE_DIR "${PROJECT_SOURCE_DIR}/.." ABSOLUTE)
get_filename_component(DISTWORKER_PREFIX "${DistWorker_DIR}/../../.." ABSOLUTE)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
# Otherwise the installed headers count as system headers, and their warnings are hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-Wall -Wextra -Werror)
if(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1 -g)
endif()

set(DISTWORKER_CARGO_TARGET_DIR "${DISTWORKER_SOURCE_DIR}/target" CACHE PATH "Where Cargo builds.")
set(SUITES "" CACHE STRING "The directories to build. Default: all.")
if(NOT SUITES)
  file(GLOB SUITES RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS */CMakeLists.txt)
  list(TRANSFORM SUITES REPLACE "/CMakeLists.txt" "")
endif()
include(support/cases.cmake)
foreach(suite IN LISTS SUITES)
  add_subdirectory(${suite})
endforeach()
