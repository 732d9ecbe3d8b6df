# The MPI plug-in. It is tied to one implementation, so its source is installed too.

set(DISTWORKER_MPI AUTO CACHE STRING "Build the MPI plug-in: ON, OFF, or AUTO if mpicc is found.")
find_program(MPI_C_COMPILER NAMES mpicc HINTS "$ENV{MPI_HOME}/bin" DOC "The compiler of the MPI plug-in")

set(source "${PROJECT_SOURCE_DIR}/dropins/mpi/transport.c")
install(FILES "${source}" DESTINATION share/distworker/mpi)

# The host's mpicc would link it against the host's glibc.
if(CMAKE_SYSROOT AND DISTWORKER_MPI STREQUAL "AUTO")
  set(DISTWORKER_MPI OFF)
endif()
if(DISTWORKER_MPI AND MPI_C_COMPILER)
  # Debian has mpicc in one package, and mpi.h in another.
  execute_process(COMMAND "${MPI_C_COMPILER}" -E "${source}" RESULT_VARIABLE is_unusable OUTPUT_QUIET ERROR_QUIET)
endif()
if(DISTWORKER_MPI AND MPI_C_COMPILER AND NOT is_unusable)
  set(plugin "${PROJECT_BINARY_DIR}/lib/distworker/libdistworker_mpi.so")
  add_custom_command(OUTPUT "${plugin}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${PROJECT_BINARY_DIR}/lib/distworker"
    COMMAND "${MPI_C_COMPILER}" -std=c11 -O2 -shared -fPIC -pthread "${source}" -o "${plugin}"
    DEPENDS "${source}" VERBATIM)
  add_custom_target(distworker_mpi ALL DEPENDS "${plugin}")
  install(PROGRAMS "${plugin}" DESTINATION lib/distworker)
elseif(DISTWORKER_MPI AND NOT DISTWORKER_MPI STREQUAL "AUTO")
  message(FATAL_ERROR "DISTWORKER_MPI is on, but no working mpicc was found. "
                      "Install libopenmpi-dev or libmpich-dev, or set MPI_C_COMPILER.")
endif()
