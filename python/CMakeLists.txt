# The native module of the Python package. It is installed at the top of the prefix, which in a
# wheel is the package's own directory.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(distworker_python MODULE ${sources})
set_target_properties(distworker_python PROPERTIES
  PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
  C_STANDARD 11 C_VISIBILITY_PRESET hidden
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/lib")
target_compile_options(distworker_python PRIVATE -Wall -Wextra)
target_link_libraries(distworker_python PRIVATE DistWorker::distworker Python::Module)
install(TARGETS distworker_python DESTINATION .)

# For `distworker new`.
install(DIRECTORY ../examples DESTINATION share/distworker
        PATTERN __pycache__ EXCLUDE PATTERN outputs EXCLUDE)
