# Levels 4 to 6, on hosts that are processes of this machine and on MPI ranks.
include(${CMAKE_CURRENT_LIST_DIR}/../support/cases.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
dist_add_cases(cluster_tests PREFIX cluster SOURCES ${sources})
target_compile_definitions(cluster_tests PRIVATE MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh")
add_library(cluster_plugin MODULE ../abuse/plugin.cpp)
target_link_libraries(cluster_plugin PRIVATE DistWorker::distworker)
add_dependencies(cluster_tests cluster_plugin)
target_compile_definitions(cluster_tests PRIVATE PLUGIN="$<TARGET_FILE:cluster_plugin>")
# Lambdas travel by their addresses, which then have to be the same on every rank.
target_link_options(cluster_tests PRIVATE -no-pie)
target_precompile_headers(cluster_tests PRIVATE ${CMAKE_CURRENT_LIST_DIR}/common.hpp)

foreach(name in_a_program_that_owns_mpi with_another_version starts_and_finalises_on_one_thread
             no_rank_finalises_unless_all_do over_tcp_between_namespaces on_mpich under_another_launcher)
  add_test(NAME cluster.launch.${name}
    COMMAND bash ${CMAKE_CURRENT_LIST_DIR}/launch.sh ${name} ${DISTWORKER_PREFIX} $<TARGET_FILE:cluster_tests>)
  set_tests_properties(cluster.launch.${name} PROPERTIES TIMEOUT 120 SKIP_RETURN_CODE 77)
endforeach()
set_tests_properties(cluster.launch.on_mpich cluster.launch.under_another_launcher PROPERTIES LABELS full TIMEOUT 900)
