# Collectives in group tasks, between processes that have met by name, and as nodes of the graph.
# tests/python/test_collectives.py covers distworker.communicator.

dist_add_cases(collective_tests PREFIX collective SOURCES failures.cpp nodes.cpp serial.cpp)
target_compile_options(collective_tests PRIVATE -O0)

add_library(collective_kernels MODULE spawned.c)
target_link_libraries(collective_kernels PRIVATE DistWorker::distworker)
target_compile_definitions(collective_tests PRIVATE SPAWNED="$<TARGET_FILE:collective_kernels>")
