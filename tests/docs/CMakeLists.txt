# Every block of code in the manual, page by page. See snippets.py.

# The environment of tests/python, which has the wheel.
set(python "${PROJECT_BINARY_DIR}/python")
if(NOT "python" IN_LIST SUITES)
  add_custom_target(docs_wheel ALL
    COMMAND "${CMAKE_COMMAND}" -E env "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}"
            "${PROJECT_SOURCE_DIR}/python/install" "${python}"
    VERBATIM)
endif()

function(add_pages name)
  add_test(NAME docs.${name}
    COMMAND "${python}/venv/bin/python" "${CMAKE_CURRENT_SOURCE_DIR}/snippets.py" ${ARGN})
  set_tests_properties(docs.${name} PROPERTIES TIMEOUT 240
    ENVIRONMENT "PREFIX=${DISTWORKER_PREFIX};TARGET=${DISTWORKER_CARGO_TARGET_DIR}")
endfunction()

file(GLOB pages CONFIGURE_DEPENDS "${DISTWORKER_SOURCE_DIR}/*.md" "${DISTWORKER_SOURCE_DIR}/docs/*.md")
foreach(page IN LISTS pages)
  get_filename_component(name "${page}" NAME_WE)
  add_pages(${name} "${page}")
endforeach()

add_pages(slow --full ${pages})
set_tests_properties(docs.slow PROPERTIES TIMEOUT 3600 LABELS full)
