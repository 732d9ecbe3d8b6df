# c_examples/.
include(../support/cases.cmake)
set(examples "${DISTWORKER_SOURCE_DIR}/c_examples")

add_library(example_matrix STATIC "${examples}/matrix.c" "${examples}/kernels.c")
target_include_directories(example_matrix PUBLIC "${examples}")
target_link_libraries(example_matrix PUBLIC m)
target_compile_options(example_matrix PRIVATE -O2 -pedantic)

dist_add_cases(example_cases PREFIX examples SOURCES reader.cpp residual.cpp)
target_link_libraries(example_cases PRIVATE example_matrix)

add_executable(example_cholesky "${examples}/cholesky.c")
target_link_libraries(example_cholesky PRIVATE example_matrix DistWorker::distworker)

add_executable(example_hello_cpp "${examples}/hello.cpp")
target_link_libraries(example_hello_cpp PRIVATE DistWorker::distworker)
add_test(NAME examples.hello_cpp COMMAND example_hello_cpp)
set_tests_properties(examples.hello_cpp PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "= 5050\n$")

# Each is a function of cholesky.sh. `script` builds the library, unless tests/run has.
foreach(name sizes indefinite refusals script ranks missing_tools)
  add_test(NAME examples.cholesky.${name}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/cholesky.sh" ${name} $<TARGET_FILE:example_cholesky>)
  set_tests_properties(examples.cholesky.${name} PROPERTIES TIMEOUT 120)
endforeach()
set_tests_properties(examples.cholesky.script examples.cholesky.ranks PROPERTIES TIMEOUT 600)
# A rank that another test keeps from the CPU for a whole solve is given no task.
set_tests_properties(examples.cholesky.ranks PROPERTIES RUN_SERIAL ON)

# The script builds the example, and installs OpenBLAS, oneTBB and the JSON library if they are missing.
add_test(NAME examples.serve COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/serve.sh")
set_tests_properties(examples.serve PROPERTIES TIMEOUT 600)
