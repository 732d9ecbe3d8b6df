# The cross-build for aarch64, under QEMU. Each test is a function of check.sh.
foreach(name build exports cases wrapped_main neon)
  add_test(NAME aarch64.${name}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" ${name} "${DISTWORKER_PREFIX}")
  set_tests_properties(aarch64.${name} PROPERTIES LABELS full TIMEOUT 3600 SKIP_RETURN_CODE 77
    RUN_SERIAL ON ENVIRONMENT "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
endforeach()
set_tests_properties(aarch64.build PROPERTIES FIXTURES_SETUP aarch64)
set_tests_properties(aarch64.exports aarch64.cases aarch64.wrapped_main PROPERTIES FIXTURES_REQUIRED aarch64)
