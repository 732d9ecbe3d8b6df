# PTO callables through the C API: on platform cpu, on a host runtime of our own, and in mailboxes.

set(fixtures ${CMAKE_CURRENT_BINARY_DIR}/fixtures)
add_custom_target(pto_fixtures)

function(pto_fixture path source)
  string(MAKE_C_IDENTIFIER pto_${path} target)
  get_filename_component(directory ${fixtures}/${path} DIRECTORY)
  get_filename_component(name ${path} NAME)
  add_library(${target} MODULE fixtures/${source})
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${directory})
  target_compile_definitions(${target} PRIVATE ${ARGN})
  target_include_directories(${target} PRIVATE ${DISTWORKER_PREFIX}/include/distworker/pto)
  add_dependencies(pto_fixtures ${target})
endfunction()

foreach(kernel add multiply scribble)
  pto_fixture(${kernel} kernels.c KERNEL=${kernel})
endforeach()
pto_fixture(orchestrations orchestrations.cpp)

# An install, with one runtime that works and one from a later PTO.
set(sim root/build/lib/a2a3/sim)
pto_fixture(${sim}/libcpu_sim_context host_runtime.c SIM_CONTEXT)
pto_fixture(${sim}/host_build_graph/libhost_runtime host_runtime.c)
pto_fixture(${sim}/newer/libhost_runtime host_runtime.c NEWER)
foreach(runtime host_build_graph newer)
  file(WRITE ${fixtures}/${sim}/${runtime}/libaicpu_kernel.so aicpu)
  file(WRITE ${fixtures}/${sim}/${runtime}/libaicore_kernel.so aicore)
endforeach()

dist_add_cases(pto_tests PREFIX pto SOURCES builders.cpp cpu.cpp loader.cpp mailboxes.cpp)
target_compile_definitions(pto_tests PRIVATE FIXTURES="${fixtures}")
target_compile_options(pto_tests PRIVATE -O0)
add_dependencies(pto_tests pto_fixtures)
