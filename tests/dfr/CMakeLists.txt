# libdistworker_dfr.so, through its ABI. tests/python/test_concrete.py runs real circuits on it.

set(library "${DISTWORKER_PREFIX}/lib/libdistworker_dfr.so")

add_test(NAME dfr.exports COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/exports.sh" "${library}")
set_tests_properties(dfr.exports PROPERTIES TIMEOUT 60)

foreach(name first_circuit other_circuit)
  add_library(dfr_${name} MODULE renamed.c)
  target_compile_definitions(dfr_${name} PRIVATE NAME=${name})
endforeach()

add_executable(dfr_wrapped wrapped.cpp)
target_link_libraries(dfr_wrapped PRIVATE "${library}" -Wl,--wrap=main)

add_library(dfr_loops MODULE loops.c)
target_compile_options(dfr_loops PRIVATE -fopenmp)
target_link_options(dfr_loops PRIVATE -fopenmp)

dist_add_cases(dfr_abi PREFIX dfr SOURCES futures.cpp openmp.cpp process.cpp ranks.cpp)
target_link_libraries(dfr_abi PRIVATE "${library}")
target_compile_definitions(dfr_abi PRIVATE
  WRAPPED="$<TARGET_FILE:dfr_wrapped>" LOOPS="$<TARGET_FILE:dfr_loops>"
  FIRST="$<TARGET_FILE:dfr_first_circuit>" OTHER="$<TARGET_FILE:dfr_other_circuit>"
  MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh")
set_target_properties(dfr_abi PROPERTIES ENABLE_EXPORTS ON)
target_compile_options(dfr_abi PRIVATE -O0)
add_dependencies(dfr_abi dfr_wrapped dfr_loops dfr_first_circuit dfr_other_circuit)

dist_add_cases(dfr_graphs PREFIX dfr SOURCES graphs.cpp MEMCHECK)
target_link_libraries(dfr_graphs PRIVATE "${library}")

# They run under LeakSanitizer, which is quick enough for every run. It only replaces malloc.
execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=liblsan.so
  OUTPUT_VARIABLE lsan OUTPUT_STRIP_TRAILING_WHITESPACE)
if(EXISTS "${lsan}" AND NOT CMAKE_CROSSCOMPILING)
  set_tests_properties(dfr.graphs.one_call_at_a_time dfr.graphs.overlapping_calls PROPERTIES
    ENVIRONMENT "LD_PRELOAD=${lsan}")
else()
  add_test(NAME dfr.graphs.leaks COMMAND sh -c "echo 'no liblsan.so that runs here'; exit 77")
  set_tests_properties(dfr.graphs.leaks PROPERTIES TIMEOUT 10 SKIP_RETURN_CODE 77)
endif()
