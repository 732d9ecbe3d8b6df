cmake_minimum_required(VERSION 3.18)
project(Consumer C)

find_package(DistWorker 999 QUIET)
if(DistWorker_FOUND)
  message(FATAL_ERROR "version ${DistWorker_VERSION} passed for 999")
endif()
find_package(DistWorker ${VERSION} EXACT REQUIRED)
find_package(DistWorker REQUIRED)  # as a dependency of the project might, again

add_executable(hello hello.c)
target_link_libraries(hello PRIVATE DistWorker::distworker)
