# The CPU device's libhccl.so, and the HCCL task of the C API.

set(home "${DISTWORKER_PREFIX}/lib/distworker/ascend")
include_directories("${home}/include")

dist_add_cases(hccl_library PREFIX hccl SOURCES communicators.cpp library.cpp servers.cpp tables.cpp)
target_compile_definitions(hccl_library PRIVATE MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh"
  PLUGIN="${DISTWORKER_PREFIX}/lib/distworker/libdistworker_mpi.so")
target_link_options(hccl_library PRIVATE -Wl,--export-dynamic-symbol=MPI_Isend -Wl,--export-dynamic-symbol=dist_comm_run)
target_link_libraries(hccl_library PRIVATE "${home}/lib64/libhccl.so" "${home}/lib64/libruntime.so")

add_library(hccl_fake MODULE fake_runtime.c)
dist_add_cases(hccl_task PREFIX hccl SOURCES task.cpp)
target_compile_definitions(hccl_task PRIVATE FAKE="$<TARGET_FILE:hccl_fake>")

foreach(target hccl_library hccl_task)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

foreach(check exports pyhccl)
  add_test(NAME hccl.${check}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/clients.sh" ${check} "${home}")
  set_tests_properties(hccl.${check} PROPERTIES TIMEOUT 240
    ENVIRONMENT "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
endforeach()
