# lib/libdistworker.a, and its pkg-config file.

set(archive "${PROJECT_BINARY_DIR}/lib/libdistworker.a")
add_custom_target(distworker_archive ALL
  COMMAND "${CMAKE_COMMAND}" "-DFROM=${distworker_cargo_output}" "-DTO=${archive}"
          "-DCC=${CMAKE_C_COMPILER}" "-DNM=${CMAKE_NM}" "-DOBJCOPY=${CMAKE_OBJCOPY}" "-DAR=${CMAKE_AR}"
          -P "${CMAKE_CURRENT_LIST_DIR}/Prelink.cmake"
  BYPRODUCTS "${archive}"
  VERBATIM)
add_dependencies(distworker_archive distworker_core)
install(FILES "${archive}" DESTINATION lib)

configure_file(cmake/distworker-static.pc.in package/distworker-static.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/package/distworker-static.pc" DESTINATION lib/pkgconfig)
