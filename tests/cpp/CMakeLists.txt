# distworker.hpp.
include(../support/cases.cmake)

add_library(cpp_kernels MODULE kernels.cpp)
target_link_libraries(cpp_kernels PRIVATE DistWorker::distworker)
add_library(cpp_plugin MODULE plugin.cpp)
target_link_libraries(cpp_plugin PRIVATE DistWorker::distworker)

dist_add_cases(cpp_wrapper PREFIX cpp SOURCES
  arguments.cpp boxes.cpp closures.cpp devices.cpp exceptions.cpp futures.cpp graphs.cpp hosts.cpp jobs.cpp
  lists.cpp loops.cpp names.cpp plugins.cpp worker.cpp)
target_compile_definitions(cpp_wrapper PRIVATE KERNELS="$<TARGET_FILE:cpp_kernels>" PLUGIN="$<TARGET_FILE:cpp_plugin>"
  MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh")
add_dependencies(cpp_wrapper cpp_plugin cpp_kernels)

add_test(NAME cpp.misuse
  COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/misuse.sh" "${CMAKE_CXX_COMPILER}" "${DISTWORKER_PREFIX}")
set_tests_properties(cpp.misuse PROPERTIES TIMEOUT 120)
