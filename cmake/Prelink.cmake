# A script: makes the archive TO out of Cargo's in the directory FROM, with CC, NM, OBJCOPY and AR.
#
# Cargo's has the whole of Rust's runtime in global symbols, which clash with those of any other Rust
# library in a program. Ours is one object that, as the shared library does, exports only dist_*.

if(NOT "${FROM}/libdistworker.a" IS_NEWER_THAN "${TO}" AND
   NOT "${CMAKE_CURRENT_LIST_FILE}" IS_NEWER_THAN "${TO}")
  return()
endif()

set(work "${TO}.work")
file(REMOVE_RECURSE "${work}")
file(MAKE_DIRECTORY "${work}")

function(run)
  execute_process(COMMAND ${ARGV} WORKING_DIRECTORY "${work}" RESULT_VARIABLE status OUTPUT_VARIABLE output)
  if(status)
    message(FATAL_ERROR "${ARGV0} failed (${status}). -DDISTWORKER_STATIC=OFF leaves out the static library.")
  endif()
  set(output "${output}" PARENT_SCOPE)
endfunction()

run("${NM}" -D --defined-only "${FROM}/libdistworker.so")
string(REGEX MATCHALL "dist_[a-z0-9_]+" roots "${output}")
list(TRANSFORM roots PREPEND "-Wl,-u,")
# Section groups are dissolved: a later link could drop one for another library's, and its symbols,
# being local by then, would go with it.
run("${CC}" -r -nostdlib -fuse-ld=bfd -Wl,--gc-sections,--force-group-allocation ${roots}
    "${FROM}/libdistworker.a" -o distworker.o)
# First, as nm and ar would hand this bitcode to whichever LLVM plug-in is installed.
run("${OBJCOPY}" --remove-section=.llvmbc --remove-section=.llvmcmd distworker.o)
# What only discarded code imported stays listed, and is no longer weak: functions of a newer glibc.
run("${NM}" --undefined-only distworker.o)
string(REGEX REPLACE " +[A-Za-z] " "" imports "${output}")
file(WRITE "${work}/imports" "${imports}")
run("${OBJCOPY}" --wildcard "--keep-global-symbol=dist_*" --strip-unneeded-symbols=imports distworker.o)
run("${AR}" crsD libdistworker.a distworker.o)
file(RENAME "${work}/libdistworker.a" "${TO}")
file(REMOVE_RECURSE "${work}")
