# Each test_NAME.py is the test python.NAME, run by pytest against the installed wheel. Its cases
# marked `full` are the test python.NAME.full.

set(work "${CMAKE_CURRENT_BINARY_DIR}")
add_custom_target(python_wheel ALL
  COMMAND "${CMAKE_COMMAND}" -E env "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}"
          "${CMAKE_CURRENT_SOURCE_DIR}/install" "${work}"
  VERBATIM)

file(GLOB files CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE ".*/test_(.*)\\.py$" "python.\\1" name "${file}")
  set(pytest "${work}/venv/bin/python" -m pytest "${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  file(STRINGS "${file}" marks REGEX "pytest\\.mark\\.full")
  if(NOT marks MATCHES "pytestmark")
    add_test(NAME ${name} COMMAND ${pytest} -m "not full")
    set_tests_properties(${name} PROPERTIES TIMEOUT 240)
  endif()
  if(marks)
    add_test(NAME ${name}.full COMMAND ${pytest} -m full --timeout 1800)
    set_tests_properties(${name}.full PROPERTIES TIMEOUT 3600 LABELS full RUN_SERIAL ON)
  endif()
endforeach()
