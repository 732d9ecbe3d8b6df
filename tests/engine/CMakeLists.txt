# The engine's promises, through the C API alone. One topic a file.
include(${CMAKE_CURRENT_LIST_DIR}/../support/cases.cmake)

dist_add_cases(engine_tests PREFIX engine MEMCHECK SOURCES
  affinity.cpp
  boxes.cpp
  call.cpp
  cancel.cpp
  chaos.cpp
  child_groups.cpp
  children.cpp
  clients.cpp
  commute.cpp
  completion.cpp
  conditionals.cpp
  counters.cpp
  dump.cpp
  events.cpp
  failure.cpp
  groups.cpp
  guest.cpp
  hooks.cpp
  inline_replay.cpp
  jobs.cpp
  log.cpp
  lookahead.cpp
  loops.cpp
  memory.cpp
  nested.cpp
  new_buffers.cpp
  ordering.cpp
  own_work.cpp
  progress.cpp
  rebinding.cpp
  reduce.cpp
  replay.cpp
  results.cpp
  retries.cpp
  serial.cpp
  shutdown.cpp
  staging.cpp
  steady_state.cpp
  stopping.cpp
  streams.cpp
  submitters.cpp
  threads.cpp
  timeouts.cpp
  waiting.cpp
  wide_ranges.cpp
)
# The library must find the malloc of steady_state.cpp.
set_target_properties(engine_tests PROPERTIES ENABLE_EXPORTS ON)
target_precompile_headers(engine_tests PRIVATE ${CMAKE_CURRENT_LIST_DIR}/common.hpp)
