# The extension module of the Python package. It is installed at the top of the prefix, which in a
# wheel is the package's own directory.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(sys.abiflags)"
                OUTPUT_VARIABLE abi_flags)
if(abi_flags MATCHES "t")
  message(FATAL_ERROR "distworker does not support the free-threaded build of CPython, and "
                      "${Python_EXECUTABLE} is one. Use a build with the GIL.")
endif()

# It keeps to the stable ABI of Python 3.11, and so is the same whichever interpreter builds it.
set(DISTWORKER_CARGO "${CMAKE_COMMAND}" -E env PYO3_NO_PYTHON=1 "${DISTWORKER_CARGO}")
distworker_cargo_build(distworker_python
  ARGS --package distworker-python
  FILES libdistworker_python.so ./_native.abi3.so)

# For `distworker new`.
install(DIRECTORY ../examples DESTINATION share/distworker
        PATTERN __pycache__ EXCLUDE PATTERN outputs EXCLUDE)
