# Runs Cargo as a step of the CMake build.

find_program(DISTWORKER_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin"
             DOC "The cargo that builds distworker")
if(NOT DISTWORKER_CARGO)
  message(FATAL_ERROR "distworker is written in Rust, and cargo was not found. "
                      "Install it from https://rustup.rs, or set DISTWORKER_CARGO.")
endif()

set(DISTWORKER_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH
    "Where Cargo builds. Name the checkout's target/ to share its release build.")

set(distworker_triple "")
if(CMAKE_CROSSCOMPILING)
  set(distworker_triple "${CMAKE_SYSTEM_PROCESSOR}-unknown-linux-gnu")
endif()
set(DISTWORKER_CARGO_TARGET "${distworker_triple}" CACHE STRING "The target triple, in a cross-build.")

set(distworker_cargo_options --release --locked --target-dir "${DISTWORKER_CARGO_TARGET_DIR}")
set(distworker_cargo_output "${DISTWORKER_CARGO_TARGET_DIR}/${DISTWORKER_CARGO_TARGET}/release")
set(distworker_linker "${CMAKE_C_COMPILER}")
if(CMAKE_SYSROOT)
  # A library needs the glibc that it was linked against, or a later one. A native compiler looks in
  # the host's directories even with --sysroot, so those of the sysroot are put first.
  set(flags "'--sysroot=${CMAKE_SYSROOT}'")
  foreach(directory usr/lib64 lib64 usr/lib/${CMAKE_LIBRARY_ARCHITECTURE} lib/${CMAKE_LIBRARY_ARCHITECTURE})
    string(APPEND flags " '-B${CMAKE_SYSROOT}/${directory}' '-L${CMAKE_SYSROOT}/${directory}'")
  endforeach()
  # The compiler's libgcc_s asks for the host's glibc. At run time it is the target's own.
  set(distworker_linker "${PROJECT_BINARY_DIR}/sysroot-cc")
  file(WRITE "${PROJECT_BINARY_DIR}/package/sysroot-cc"
       "#!/bin/sh\nexec '${CMAKE_C_COMPILER}' ${flags} -Wl,--allow-shlib-undefined \"$@\"\n")
  file(COPY "${PROJECT_BINARY_DIR}/package/sysroot-cc" DESTINATION "${PROJECT_BINARY_DIR}"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  list(APPEND distworker_cargo_options --config "target.'cfg(unix)'.linker='${distworker_linker}'")
endif()
if(DISTWORKER_CARGO_TARGET)
  list(APPEND distworker_cargo_options --target "${DISTWORKER_CARGO_TARGET}"
       --config "target.${DISTWORKER_CARGO_TARGET}.linker='${distworker_linker}'")
endif()

# distworker_cargo_build(<target> ARGS <cargo argument>... FILES <built> <installed> ...)
#
# Adds <target>, one `cargo build --release`. Each <built> file of Cargo's output is installed at
# the path <installed> under the prefix. It is also copied to that path under the build tree, so
# that the relative paths between the files hold before they are installed.
#
# Cargo unifies features within a call: crates that need different ones take a call each.
function(distworker_cargo_build target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ARGS;FILES")
  set(copy_commands)
  set(staged_files)
  while(arg_FILES)
    list(POP_FRONT arg_FILES built installed)
    get_filename_component(directory "${installed}" DIRECTORY)
    set(staged "${PROJECT_BINARY_DIR}/${installed}")
    list(APPEND copy_commands
      COMMAND "${CMAKE_COMMAND}" -E make_directory "${PROJECT_BINARY_DIR}/${directory}"
      COMMAND "${CMAKE_COMMAND}" -E copy_if_different
              "${distworker_cargo_output}/${built}" "${staged}")
    list(APPEND staged_files "${staged}")
    install(PROGRAMS "${staged}" DESTINATION "${directory}")
  endwhile()

  # Always run: only Cargo knows what is out of date.
  add_custom_target(${target} ALL
    COMMAND ${DISTWORKER_CARGO} build ${distworker_cargo_options} ${arg_ARGS}
    ${copy_commands}
    BYPRODUCTS ${staged_files}
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    USES_TERMINAL VERBATIM)
endfunction()
