# Collectives in group tasks, between processes that have met by name, and as nodes of the graph.
# tests/python/test_collectives.py covers distworker.communicator.

dist_add_cases(collective_tests PREFIX collective SOURCES failures.cpp nodes.cpp serial.cpp)
target_compile_options(collective_tests PRIVATE -O0)

add_library(collective_kernels MODULE spawned.c)
target_link_libraries(collective_kernels PRIVATE DistWorker::distworker)
target_compile_definitions(collective_tests PRIVATE SPAWNED="$<TARGET_FILE:collective_kernels>")

add_test(NAME collective.neon COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/neon" "${CMAKE_CURRENT_BINARY_DIR}")
set_tests_properties(collective.neon PROPERTIES TIMEOUT 900 LABELS full SKIP_RETURN_CODE 77)
