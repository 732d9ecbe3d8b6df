# The CPU device through Ascend's interface, and the device layer on it and on fake runtimes of the
# older generations. tests/python/test_device.py covers distworker.Device.

set(home "${DISTWORKER_PREFIX}/lib/distworker/ascend")
set(kernels "${CMAKE_CURRENT_BINARY_DIR}/kernels.so")
include_directories("${home}/include")
add_compile_definitions(KERNELS="${kernels}" FAKES="${CMAKE_CURRENT_BINARY_DIR}")

add_library(device_kernels MODULE kernels.c)
set_target_properties(device_kernels PROPERTIES PREFIX "" OUTPUT_NAME kernels)

function(add_fake name file)
  add_library(device_fake_${name} MODULE fake_runtime.c)
  set_target_properties(device_fake_${name} PROPERTIES OUTPUT_NAME ${file} LIBRARY_OUTPUT_DIRECTORY ${name})
  target_compile_definitions(device_fake_${name} PRIVATE ${ARGN})
  # Several are loaded into the global scope, and each must keep to its own notes.
  target_link_options(device_fake_${name} PRIVATE -Wl,-Bsymbolic)
endfunction()
add_fake(old runtime GENERATION=0)
add_fake(mid runtime GENERATION=1)
add_fake(0903 runtime GENERATION=2)
add_fake(simulator runtime_camodel GENERATION=3)

dist_add_cases(device_cpu PREFIX device
  SOURCES acl_capture.cpp acl_devices.cpp acl_memory.cpp acl_streams.cpp acl_tools.cpp
          failures.cpp launches.cpp layouts.c models.cpp serial.cpp streams.cpp)
target_link_libraries(device_cpu PRIVATE "${home}/lib64/libascendcl.so" "${home}/lib64/libruntime.so")

# It does not link to a runtime, so that the layer has to find one.
dist_add_cases(device_layer PREFIX device SOURCES chips.cpp generations.cpp kernel_data.cpp layer.cpp)

foreach(target device_cpu device_layer)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

foreach(check exports makefile simulator)
  add_test(NAME device.tree.${check}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/tree.sh" ${check} "${DISTWORKER_PREFIX}")
  set_tests_properties(device.tree.${check} PROPERTIES TIMEOUT 60)
endforeach()

add_test(NAME device.ttk COMMAND python3 "${CMAKE_CURRENT_SOURCE_DIR}/ttk.py" "${kernels}")
set_tests_properties(device.ttk PROPERTIES TIMEOUT 60
  ENVIRONMENT "LD_LIBRARY_PATH=${DISTWORKER_PREFIX}/lib/distworker/cpu")

add_test(NAME device.benchmark
  COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/tree.sh" benchmark "${DISTWORKER_PREFIX}")
set_tests_properties(device.benchmark PROPERTIES TIMEOUT 300 LABELS full)
