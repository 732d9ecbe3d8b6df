# Each fuzz target, for half a minute.
foreach(name callable ring wire)
  add_test(NAME fuzz.${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" ${name} -max_total_time=30)
  set_tests_properties(fuzz.${name} PROPERTIES LABELS full TIMEOUT 1800 SKIP_RETURN_CODE 77
    ENVIRONMENT "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
endforeach()
