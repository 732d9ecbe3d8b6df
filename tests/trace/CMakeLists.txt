find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_executable(traced traced.c)
set_target_properties(traced PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON)
target_compile_options(traced PRIVATE -Wall -Wextra -Werror)
target_link_libraries(traced PRIVATE DistWorker::distworker)

foreach(case by_call by_environment in_a_child one_clock names rendering failures dropped replay
             nested group refusals)
  add_test(NAME trace.${case}
           COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/check.py $<TARGET_FILE:traced>
                   ${case})
  set_tests_properties(trace.${case} PROPERTIES TIMEOUT 60 SKIP_RETURN_CODE 77)
endforeach()
