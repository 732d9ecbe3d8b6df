# Rules for the source itself.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

add_test(NAME source.imports
  COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/imports.py" "${DISTWORKER_SOURCE_DIR}")
set_tests_properties(source.imports PROPERTIES TIMEOUT 60)
