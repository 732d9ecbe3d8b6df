# The engine's cases under AddressSanitizer and ThreadSanitizer.
foreach(sanitizer address thread)
  add_test(NAME sanitize.${sanitizer}
    COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" ${sanitizer} "${DISTWORKER_PREFIX}")
  set_tests_properties(sanitize.${sanitizer} PROPERTIES LABELS full TIMEOUT 3600 SKIP_RETURN_CODE 77
    RUN_SERIAL ON ENVIRONMENT "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
endforeach()
