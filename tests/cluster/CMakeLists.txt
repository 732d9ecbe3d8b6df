# Levels 4 to 6, on hosts that are processes of this machine and on MPI ranks.
include(${CMAKE_CURRENT_LIST_DIR}/../support/cases.cmake)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
dist_add_cases(cluster_tests PREFIX cluster SOURCES ${sources})
# Lambdas travel by their addresses, which then have to be the same on every rank.
target_link_options(cluster_tests PRIVATE -no-pie)
target_precompile_headers(cluster_tests PRIVATE ${CMAKE_CURRENT_LIST_DIR}/common.hpp)
