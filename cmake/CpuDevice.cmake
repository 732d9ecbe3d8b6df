# The CPU device: its libraries in lib/distworker/cpu, and in lib/distworker/ascend a directory that
# serves as ASCEND_HOME_PATH.

set(cpu lib/distworker/cpu)
set(home lib/distworker/ascend)

distworker_cargo_build(distworker_cpu_device
  ARGS --package distworker-runtime --package distworker-ascendcl --package distworker-hccl
  FILES libruntime.so ${cpu}/libruntime.so
        libascendcl.so ${cpu}/libascendcl.so
        libhccl.so ${cpu}/libhccl.so)

# Other names under which programs link to ACL. A wheel cannot hold links: there these serve only
# the linker, and lib64 holds copies.
set(staged "${PROJECT_BINARY_DIR}/${cpu}")
file(MAKE_DIRECTORY "${staged}" "${PROJECT_BINARY_DIR}/${home}")
foreach(name libacl_rt.so libacl_rt_impl.so libacl_tdt_channel.so libacl_tdt_queue.so
             libmsprofiler.so libprofapi.so)
  file(REMOVE "${staged}/${name}")
  if(DISTWORKER_PYTHON)
    file(WRITE "${staged}/${name}" "INPUT(libascendcl.so)\n")
  else()
    file(CREATE_LINK libascendcl.so "${staged}/${name}" SYMBOLIC)
  endif()
  install(FILES "${staged}/${name}" DESTINATION ${cpu})
endforeach()

# Gives libLIBRARY.so the name libALIAS.so, under which programs open it at run time. In a wheel a copy
# would have a state of its own, so there the alias is an empty library that needs the other.
function(distworker_library_alias alias library)
  set(file "${staged}/lib${alias}.so")
  if(DISTWORKER_PYTHON)
    # Not a step of that target: for Ninja, CMake drops a custom target whose own commands have a `$`.
    add_custom_command(OUTPUT "${file}" DEPENDS distworker_cpu_device "${staged}/lib${library}.so"
      COMMAND "${CMAKE_COMMAND}" -E rm -f "${file}"
      COMMAND "${CMAKE_C_COMPILER}" -shared -nostdlib -xc /dev/null -o "${file}"
              "-Wl,--no-as-needed,-rpath,$ORIGIN" "-L${staged}" -l${library}
      VERBATIM)
    add_custom_target(distworker_${alias} ALL DEPENDS "${file}")
  else()
    file(CREATE_LINK lib${library}.so "${file}" SYMBOLIC)
  endif()
  install(PROGRAMS "${file}" DESTINATION ${cpu})
endfunction()
distworker_library_alias(runtime_camodel runtime) # the vendor's simulator
distworker_library_alias(hcomm hccl) # where CANN 9 has the calls on communicators

if(DISTWORKER_PYTHON)
  install(DIRECTORY "${staged}/" DESTINATION ${home}/lib64 USE_SOURCE_PERMISSIONS)
else()
  file(CREATE_LINK ../cpu "${PROJECT_BINARY_DIR}/${home}/lib64" SYMBOLIC)
  install(FILES "${PROJECT_BINARY_DIR}/${home}/lib64" DESTINATION ${home})
endif()

# Build scripts source one or the other.
install(FILES cmake/set_env.sh DESTINATION ${home})
install(FILES cmake/set_env.sh DESTINATION ${home}/bin RENAME setenv.bash)
install(DIRECTORY include/ascend/ DESTINATION ${home}/include)
install(FILES include/distworker/cpu_kernel.h include/distworker/cpu_stream.h
        DESTINATION ${home}/include/distworker)

# The vendor splits each header into these parts.
function(distworker_header_names directory whole)
  foreach(name IN LISTS ARGN)
    set(file "${PROJECT_BINARY_DIR}/package/${directory}/${name}.h")
    file(CONFIGURE OUTPUT "${file}" CONTENT "#include \"${whole}\"\n")
    install(FILES "${file}" DESTINATION ${home}/include/${directory})
  endforeach()
endfunction()
distworker_header_names(runtime rt.h base config context dev event kernel mem rt_model stream)
distworker_header_names(hccl hccl.h hccl_comm)
distworker_header_names(acl acl.h acl_base acl_base_rt acl_prof acl_rt acl_rt_allocator acl_tdt
                        acl_tdt_queue)
