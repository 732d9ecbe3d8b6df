# Data that follows tasks onto devices, and tasks that finish later, on the device of
# support/test_device.hpp. tests/device/kernel_data.cpp has the same for kernels on the CPU device.

dist_add_cases(offload_tests PREFIX offload SOURCES boxes.cpp copies.cpp losses.cpp serial.cpp tokens.cpp
  updates.cpp waits.cpp)
target_compile_options(offload_tests PRIVATE -O0)
