# Collectives in group tasks, between processes that have met by name or through MPI, and as nodes of the graph.
# tests/python/test_collectives.py covers distworker.communicator.

dist_add_cases(collective_tests PREFIX collective SOURCES bad_calls.cpp failures.cpp hosts.cpp nodes.cpp serial.cpp)
target_compile_definitions(collective_tests PRIVATE MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh")
# Lambdas travel by their addresses, and the MPI plug-in has to find the spy.
target_link_options(collective_tests PRIVATE -no-pie -Wl,--export-dynamic-symbol=MPI_Isend)
target_compile_options(collective_tests PRIVATE -O0)

add_test(NAME collective.hosts.on_mpich
  COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/mpich.sh ${DISTWORKER_PREFIX} $<TARGET_FILE:collective_tests>)
set_tests_properties(collective.hosts.on_mpich PROPERTIES LABELS full TIMEOUT 900)

add_library(collective_kernels MODULE spawned.c)
target_link_libraries(collective_kernels PRIVATE DistWorker::distworker)
target_compile_definitions(collective_tests PRIVATE SPAWNED="$<TARGET_FILE:collective_kernels>")
