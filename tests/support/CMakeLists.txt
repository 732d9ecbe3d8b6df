# Nothing is built here. A directory of tests includes cases.cmake and calls dist_add_cases.
include(${CMAKE_CURRENT_LIST_DIR}/cases.cmake)
