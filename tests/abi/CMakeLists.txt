# The binary interface: the installed tree against abi.txt, programs built against the headers in
# frozen/, and the guard's own tests. docs/compatibility.md has the rules.

set(here "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME abi.list COMMAND python3 "${here}/guard" check --prefix "${DISTWORKER_PREFIX}")

add_executable(abi_c client.c)
add_executable(abi_cpp client.cpp)
add_library(abi_kernel MODULE kernel.c)
set_target_properties(abi_c abi_kernel PROPERTIES C_STANDARD 99)
foreach(target abi_c abi_cpp abi_kernel)
  target_include_directories(${target} PRIVATE frozen)
  target_compile_options(${target} PRIVATE -O0 -g0)
endforeach()
foreach(target abi_c abi_cpp)
  # The file, and not the target, which would bring today's headers.
  target_link_libraries(${target} PRIVATE "${DISTWORKER_PREFIX}/lib/libdistworker.so" Threads::Threads)
endforeach()
add_test(NAME abi.old_client.c COMMAND abi_c $<TARGET_FILE:abi_kernel>)
add_test(NAME abi.old_client.cpp COMMAND abi_cpp)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS breaks.py)
file(STRINGS breaks.py cases REGEX "^def case_")
list(TRANSFORM cases REPLACE "^def case_(.*)\\(.*" "\\1")
foreach(case IN LISTS cases)
  add_test(NAME abi.guard.${case} COMMAND python3 "${here}/breaks.py" "${DISTWORKER_PREFIX}" ${case})
endforeach()

get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 120
  ENVIRONMENT "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER}")
