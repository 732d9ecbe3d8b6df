# distworker_add_target(SHARED|STATIC <lib directory> <include directory> [GLOBAL])
#
# Adds DistWorker::distworker or DistWorker::distworker_static, unless it is there.
function(distworker_add_target kind lib include)
  if(kind STREQUAL "SHARED" AND NOT TARGET DistWorker::distworker)
    add_library(DistWorker::distworker SHARED IMPORTED ${ARGN})
    set_target_properties(DistWorker::distworker PROPERTIES
      IMPORTED_LOCATION "${lib}/libdistworker.so.0"
      IMPORTED_SONAME libdistworker.so.0
      INTERFACE_INCLUDE_DIRECTORIES "${include}")
  elseif(kind STREQUAL "STATIC" AND NOT TARGET DistWorker::distworker_static)
    add_library(DistWorker::distworker_static STATIC IMPORTED ${ARGN})
    set_target_properties(DistWorker::distworker_static PROPERTIES
      IMPORTED_LOCATION "${lib}/libdistworker.a"
      INTERFACE_INCLUDE_DIRECTORIES "${include}"
      INTERFACE_LINK_LIBRARIES "-lpthread;-ldl;-lrt;-lm"
      # It joins the run path until the program is installed, and so leads to distworker-child.
      INTERFACE_LINK_DIRECTORIES "${lib}"
      # In a shared library, the threads and fork handlers would outlive dlclose.
      INTERFACE_LINK_OPTIONS "LINKER:-z,nodelete")
  endif()
endfunction()
