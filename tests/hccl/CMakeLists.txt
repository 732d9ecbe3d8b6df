# The CPU device's libhccl.so, the HCCL task, and GraphEngine's adapter and store.

set(home "${DISTWORKER_PREFIX}/lib/distworker/ascend")
include_directories("${home}/include")

dist_add_cases(hccl_library PREFIX hccl SOURCES communicators.cpp library.cpp servers.cpp tables.cpp)
target_compile_definitions(hccl_library PRIVATE MPI_SETTINGS="${CMAKE_CURRENT_LIST_DIR}/../support/mpi.sh"
  PLUGIN="${DISTWORKER_PREFIX}/lib/distworker/libdistworker_mpi.so")
target_link_options(hccl_library PRIVATE -Wl,--export-dynamic-symbol=MPI_Isend)
target_link_libraries(hccl_library PRIVATE "${home}/lib64/libhccl.so" "${home}/lib64/libruntime.so")

add_library(hccl_fake MODULE fake_runtime.c)
dist_add_cases(hccl_task PREFIX hccl SOURCES task.cpp)
target_compile_definitions(hccl_task PRIVATE FAKE="$<TARGET_FILE:hccl_fake>")

# The adapter finds a stand-in for GraphEngine under the names of its headers.
foreach(name common/opskernel/ge_task_info common/opskernel/ops_kernel_info_store
             ge_runtime/task/task ge_runtime/task/task_factory)
  file(CONFIGURE OUTPUT ge/${name}.h CONTENT "#include \"${CMAKE_CURRENT_SOURCE_DIR}/graph_engine.hpp\"\n")
endforeach()
foreach(abi 0 1)
  dist_add_cases(hccl_abi${abi} PREFIX hccl.abi${abi} SOURCES adapter.cpp)
  target_sources(hccl_abi${abi} PRIVATE layouts.cpp)
  target_include_directories(hccl_abi${abi} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/ge")
  target_compile_definitions(hccl_abi${abi} PRIVATE _GLIBCXX_USE_CXX11_ABI=${abi})
  target_link_libraries(hccl_abi${abi} PRIVATE "${home}/lib64/libhccl.so" "${home}/lib64/libruntime.so")
endforeach()

foreach(target hccl_library hccl_task hccl_abi0 hccl_abi1)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

foreach(check exports pyhccl)
  add_test(NAME hccl.${check}
    COMMAND bash "${CMAKE_CURRENT_SOURCE_DIR}/clients.sh" ${check} "${home}")
  set_tests_properties(hccl.${check} PROPERTIES TIMEOUT 240
    ENVIRONMENT "CARGO_TARGET_DIR=${DISTWORKER_CARGO_TARGET_DIR}")
endforeach()
