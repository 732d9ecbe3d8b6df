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
if(DISTWORKER_CARGO_TARGET)
  list(APPEND distworker_cargo_options --target "${DISTWORKER_CARGO_TARGET}"
       --config "target.${DISTWORKER_CARGO_TARGET}.linker='${CMAKE_C_COMPILER}'")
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
