# Builds distworker with Cargo, and installs a tree that can be moved.
#
#   cmake -S . -B build && cmake --build build && cmake --install build --prefix PREFIX

cmake_minimum_required(VERSION 3.18)

file(STRINGS Cargo.toml version_line REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" crate_version "${version_line}")
project(DistWorker VERSION ${crate_version} LANGUAGES C
        DESCRIPTION "A task runtime for threads and crash-isolated processes")

option(DISTWORKER_PYTHON "Build the tree of the Python package. pip sets this." OFF)
option(DISTWORKER_STATIC "Build libdistworker.a too. It takes GNU ld." ON)

include(CMakePackageConfigHelpers)
include(cmake/Cargo.cmake)

# `lib` and `libexec` are literal, not from GNUInstallDirs: the library finds its child program,
# and the package files find the prefix, by relative paths.
set(soname libdistworker.so.0)

distworker_cargo_build(distworker_core
  ARGS --package distworker --lib --bins
  FILES libdistworker.so lib/${soname}
        distworker-child libexec/distworker-child)

distworker_cargo_build(distworker_dfr
  ARGS --package distworker-dfr
  FILES libdistworker_dfr.so lib/libdistworker_dfr.so)

include(cmake/CpuDevice.cmake)
include(cmake/Mpi.cmake)
if(DISTWORKER_STATIC AND NOT DISTWORKER_PYTHON)
  include(cmake/Static.cmake)
endif()

file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
if(DISTWORKER_PYTHON)
  # A wheel turns a link into a copy, which would load as a second engine. This serves the linker.
  file(REMOVE "${PROJECT_BINARY_DIR}/lib/libdistworker.so")
  file(WRITE "${PROJECT_BINARY_DIR}/lib/libdistworker.so" "INPUT(${soname})\n")
else()
  file(CREATE_LINK ${soname} "${PROJECT_BINARY_DIR}/lib/libdistworker.so" SYMBOLIC)
endif()
install(FILES "${PROJECT_BINARY_DIR}/lib/libdistworker.so" DESTINATION lib)
install(DIRECTORY include/distworker DESTINATION include)
install(FILES LICENSE DESTINATION share/doc/distworker)

configure_package_config_file(cmake/DistWorkerConfig.cmake.in package/DistWorkerConfig.cmake
  INSTALL_DESTINATION lib/cmake/DistWorker NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/DistWorkerConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
configure_file(cmake/distworker.pc.in package/distworker.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/DistWorkerConfig.cmake"
              "${PROJECT_BINARY_DIR}/package/DistWorkerConfigVersion.cmake"
              cmake/DistWorkerTargets.cmake
        DESTINATION lib/cmake/DistWorker)
install(FILES "${PROJECT_BINARY_DIR}/package/distworker.pc" DESTINATION lib/pkgconfig)

# The same targets as find_package gives, for projects that use add_subdirectory or FetchContent.
include(cmake/DistWorkerTargets.cmake)
distworker_add_target(SHARED "${PROJECT_BINARY_DIR}/lib" "${PROJECT_SOURCE_DIR}/include" GLOBAL)
add_dependencies(DistWorker::distworker distworker_core distworker_cpu_device)
if(TARGET distworker_archive)
  distworker_add_target(STATIC "${PROJECT_BINARY_DIR}/lib" "${PROJECT_SOURCE_DIR}/include" GLOBAL)
  add_dependencies(DistWorker::distworker_static distworker_archive distworker_cpu_device)
endif()

if(DISTWORKER_PYTHON)
  add_subdirectory(python)
endif()
