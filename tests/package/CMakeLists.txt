# The installed tree, moved, and the source, as other people's builds see them. Each test is a
# function of check.sh. tests/python/test_install.py has the wheel and the sdist.
set(quick tree exports dependencies glibc_symbols find_package add_subdirectory pkg_config dlopen spawn
          static_symbols static_pkg_config static_in_a_library c_header cpp_header readme)
set(slow fetch_content old_glibc)

foreach(name IN LISTS quick slow)
  add_test(NAME package.${name}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/check.sh" ${name} "${DISTWORKER_PREFIX}")
  set_tests_properties(package.${name} PROPERTIES TIMEOUT 180 SKIP_RETURN_CODE 77 ENVIRONMENT
    "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
  if(name IN_LIST slow)
    set_tests_properties(package.${name} PROPERTIES TIMEOUT 3600 LABELS full)
  endif()
endforeach()
