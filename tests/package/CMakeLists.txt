# The installed tree, moved, as other people's builds see it. Each is a function of check.sh.
foreach(name tree exports dependencies find_package pkg_config dlopen spawn c_header cpp_header
             readme manual)
  add_test(NAME package.${name}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" ${name} "${DISTWORKER_PREFIX}")
  set_tests_properties(package.${name} PROPERTIES TIMEOUT 180
    ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
endforeach()
