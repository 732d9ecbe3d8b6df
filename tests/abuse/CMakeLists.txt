# What hosts, the system and bad calls do to a worker. docs/hosts.md lists the guarantees.
include(../support/cases.cmake)

set(topics
    bad_calls child_fate crowding descriptors exiting faults forking host_death limits openmp plugins
    resources scribble signals spawn stdio stopping template threads write_check)
list(TRANSFORM topics APPEND .cpp OUTPUT_VARIABLE sources)
dist_add_cases(abuse SOURCES ${sources} TIMEOUT 120 MEMCHECK)
target_sources(abuse PRIVATE abuse.cpp life.cpp seccomp.cpp)
target_precompile_headers(abuse PRIVATE abuse.hpp)
# These cases wait far more than they compute, and optimising doubles the time to compile them.
target_compile_options(abuse PRIVATE -O0)

add_library(abuse_plugin MODULE plugin.cpp)
target_link_libraries(abuse_plugin PRIVATE DistWorker::distworker)

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(abuse_openmp MODULE openmp_plugin.cpp)
target_link_libraries(abuse_openmp PRIVATE OpenMP::OpenMP_CXX)

# Not linked with the library, or dlclose would have nothing to do.
add_executable(abuse_unloader unloader.cpp)
target_include_directories(abuse_unloader PRIVATE
    $<TARGET_PROPERTY:DistWorker::distworker,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(abuse_unloader PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_dependencies(abuse abuse_openmp abuse_plugin abuse_unloader)
target_compile_definitions(abuse PRIVATE
    PLUGIN="$<TARGET_FILE:abuse_plugin>"
    OPENMP_PLUGIN="$<TARGET_FILE:abuse_openmp>"
    UNLOADER="$<TARGET_FILE:abuse_unloader>"
    LIBRARY="$<TARGET_FILE:DistWorker::distworker>")
