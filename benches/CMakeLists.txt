# The benchmark programs. `benches/run` builds them on the library that DISTWORKER_LIBRARY names; a
# parent project gives the target DistWorker::distworker instead. A missing peer is left out.
cmake_minimum_required(VERSION 3.16)
project(DistWorkerBenches C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(flags -O2 -g -Wall -Wextra -Werror)
add_compile_options(${flags})

if(NOT TARGET DistWorker::distworker)
  if(NOT EXISTS "${DISTWORKER_LIBRARY}")
    message(FATAL_ERROR "Set DISTWORKER_LIBRARY to the path of libdistworker.so")
  endif()
  # Cargo does not give the file its SONAME, which is what the loader looks for.
  file(CREATE_LINK ${DISTWORKER_LIBRARY} ${PROJECT_BINARY_DIR}/libdistworker.so.0 SYMBOLIC)
  add_library(DistWorker::distworker SHARED IMPORTED)
  set_target_properties(DistWorker::distworker PROPERTIES
    IMPORTED_LOCATION ${PROJECT_BINARY_DIR}/libdistworker.so.0
    INTERFACE_INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/../include)
endif()

find_package(PkgConfig REQUIRED)
pkg_check_modules(OPENBLAS REQUIRED openblas)
add_library(bench_common STATIC programs/bare.cpp programs/cholesky.cpp programs/edges.cpp
  programs/graphs.cpp programs/harness.cpp programs/loops.cpp programs/runtime.cpp
  programs/sparse_lu.cpp)
# A loop that straddles a cache line can take twice as long, so the linker must not decide where it lies.
target_compile_options(bench_common PRIVATE -falign-functions=64 -falign-loops=64)
target_include_directories(bench_common SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIRS})
target_link_libraries(bench_common PUBLIC ${CMAKE_DL_LIBS})

add_executable(bare_bench programs/bare_bench.cpp)
target_link_libraries(bare_bench PRIVATE bench_common)

add_executable(distworker_bench programs/distworker_bench.cpp programs/allocations.cpp
  programs/launches.cpp programs/nested.cpp programs/probes.cpp programs/submitters.cpp
  programs/temporaries.cpp programs/wrapped.cpp)
find_package(Threads REQUIRED)
target_link_libraries(distworker_bench PRIVATE bench_common DistWorker::distworker Threads::Threads)

add_executable(boxes_bench programs/boxes_bench.cpp)
target_link_libraries(boxes_bench PRIVATE bench_common DistWorker::distworker)

add_executable(loops_bench programs/loops_bench.cpp)
target_link_libraries(loops_bench PRIVATE bench_common DistWorker::distworker)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_executable(libgomp_bench programs/openmp_bench.cpp)
  add_executable(loops_libgomp_bench programs/loops_openmp_bench.cpp)
  foreach(program libgomp_bench loops_libgomp_bench)
    target_compile_options(${program} PRIVATE -fopenmp)
    target_link_libraries(${program} PRIVATE bench_common -fopenmp)
  endforeach()
endif()

# CMake has one compiler to a project, and libomp is at its best with Clang's own code.
find_program(CLANGXX NAMES clang++-19 clang++)
if(CLANGXX)
  execute_process(COMMAND ${CLANGXX} -fopenmp=libomp -include omp.h -fsyntax-only -x c++ /dev/null
    RESULT_VARIABLE libomp_missing ERROR_QUIET)
endif()
if(CLANGXX AND NOT libomp_missing)
  foreach(prefix "" loops_)
    set(source ${PROJECT_SOURCE_DIR}/programs/${prefix}openmp_bench.cpp)
    add_custom_command(OUTPUT ${prefix}libomp_bench DEPENDS ${source} bench_common VERBATIM
      COMMAND ${CLANGXX} -std=c++17 ${flags} -fopenmp=libomp ${source} $<TARGET_FILE:bench_common>
        -l${CMAKE_DL_LIBS} -o ${prefix}libomp_bench)
    add_custom_target(${prefix}libomp_program ALL DEPENDS ${prefix}libomp_bench)
  endforeach()
endif()

pkg_search_module(STARPU QUIET IMPORTED_TARGET starpu-1.4 starpu-1.3)
if(STARPU_FOUND)
  add_executable(starpu_bench programs/starpu_bench.cpp)
  target_link_libraries(starpu_bench PRIVATE bench_common PkgConfig::STARPU)
endif()

# Debian's Taskflow and oneTBB are too old, so benches/run installs them here.
if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(peers $ENV{CARGO_TARGET_DIR}/benches/peers ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR}/..)
else()
  set(peers ${PROJECT_SOURCE_DIR}/../target/benches/peers)
endif()

find_package(TBB 2022.3 QUIET CONFIG HINTS ${peers}/tbb)
if(TBB_FOUND)
  foreach(program tbb_bench loops_tbb_bench)
    add_executable(${program} programs/${program}.cpp)
    target_link_libraries(${program} PRIVATE bench_common TBB::tbb)
  endforeach()
  # Its package has a debug build too, which must not be the one that is measured.
  set_target_properties(TBB::tbb PROPERTIES MAP_IMPORTED_CONFIG_DEBUG Release MAP_IMPORTED_CONFIG_NOCONFIG Release)
endif()

# Only Taskflow 4 has this header.
find_path(TASKFLOW_INCLUDE taskflow/core/task_group.hpp HINTS ${peers}/taskflow/include)
if(TASKFLOW_INCLUDE)
  add_executable(taskflow_bench programs/taskflow_bench.cpp)
  set_target_properties(taskflow_bench PROPERTIES CXX_STANDARD 20)
  target_include_directories(taskflow_bench SYSTEM PRIVATE ${TASKFLOW_INCLUDE})
  target_compile_definitions(taskflow_bench PRIVATE NDEBUG)
  target_link_libraries(taskflow_bench PRIVATE bench_common Threads::Threads)
endif()

# The programs of benches/cluster, and the plug-in through which the library uses MPI.
pkg_check_modules(OMPI QUIET IMPORTED_TARGET ompi-c)
pkg_search_module(STARPU_MPI QUIET IMPORTED_TARGET starpumpi-1.4 starpumpi-1.3)
if(OMPI_FOUND AND STARPU_MPI_FOUND)
  add_library(mpi_transport MODULE ../dropins/mpi/transport.c)
  set_target_properties(mpi_transport PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(mpi_transport PRIVATE PkgConfig::OMPI Threads::Threads)
  add_executable(cluster_distworker_bench cluster/distworker.c)
  target_link_libraries(cluster_distworker_bench PRIVATE DistWorker::distworker)
  add_executable(cluster_starpu_bench cluster/starpu.c)
  target_link_libraries(cluster_starpu_bench PRIVATE PkgConfig::STARPU_MPI PkgConfig::OMPI)
endif()
