# libdistworker_dfr.so, through its ABI. tests/python/test_concrete.py runs real circuits on it.

set(library "${DISTWORKER_PREFIX}/lib/libdistworker_dfr.so")

add_executable(dfr_wrapped wrapped.cpp)
target_link_libraries(dfr_wrapped PRIVATE "${library}" -Wl,--wrap=main)

add_library(dfr_loops MODULE loops.c)
target_compile_options(dfr_loops PRIVATE -fopenmp)
target_link_options(dfr_loops PRIVATE -fopenmp)

dist_add_cases(dfr_abi PREFIX dfr SOURCES futures.cpp openmp.cpp process.cpp)
target_link_libraries(dfr_abi PRIVATE "${library}")
target_compile_definitions(dfr_abi PRIVATE
  WRAPPED="$<TARGET_FILE:dfr_wrapped>" LOOPS="$<TARGET_FILE:dfr_loops>")
set_target_properties(dfr_abi PROPERTIES ENABLE_EXPORTS ON)
target_compile_options(dfr_abi PRIVATE -O0)
add_dependencies(dfr_abi dfr_wrapped dfr_loops)

dist_add_cases(dfr_graphs PREFIX dfr SOURCES graphs.cpp MEMCHECK)
target_link_libraries(dfr_graphs PRIVATE "${library}")

# The same cases under LeakSanitizer, which is quick enough for every run. It only replaces malloc.
execute_process(COMMAND "${CMAKE_C_COMPILER}" -print-file-name=liblsan.so
  OUTPUT_VARIABLE lsan OUTPUT_STRIP_TRAILING_WHITESPACE)
set_tests_properties(dfr.graphs.one_call_at_a_time dfr.graphs.overlapping_calls PROPERTIES
  ENVIRONMENT "LD_PRELOAD=${lsan}")
if(NOT EXISTS "${lsan}")
  message(FATAL_ERROR "tests/dfr needs GCC's liblsan.so")
endif()
