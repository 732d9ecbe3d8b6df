# The CUDA hooks of docs/devices.md on a GPU. It is skipped without one.
add_test(NAME cuda.hooks COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/run" "${DISTWORKER_PREFIX}")
set_tests_properties(cuda.hooks PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
