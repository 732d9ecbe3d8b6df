#!/usr/bin/env bash
# usage: tree.sh NAME PREFIX
# Runs check_NAME on a moved copy of the installed tree.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export PREFIX=$scratch/moved
cp -a "$2" "$PREFIX"
cd "$scratch"
home=$PREFIX/lib/distworker/ascend
strict=(-Wall -Wextra -Werror -I"$home/include")

# Each library exports what its headers declare, finds all that it imports, and stays loaded.
check_exports() {
    declared() { cat "${@/#/$home/include/}" | grep -v '^ \*' | grep -oE '\b(rt|acl|dist_cpu_)\w+\(' | tr -d '(' | sort; }
    exported() { nm -D --defined-only "$home/lib64/$1" | awk '$3 != "dist_cpu_run_kernel" { print $3 }' | sort; }
    diff <(exported libruntime.so) <(declared runtime/rt.h distworker/cpu_stream.h)
    diff <(exported libascendcl.so) <(declared acl/acl.h)
    local file
    for file in "$PREFIX"/lib/distworker/cpu/lib{runtime,ascendcl}.so; do
        if ldd -r "$file" 2>&1 | grep -E 'undefined|not found'; then exit 1; fi
        [[ $(readelf -d "$file") == *NODELETE* ]]
    done
    (cd "$home/include" && find . -name '*.h' -printf '#include <%P>\n') >all.c
    cc -std=c99 -pedantic-errors "${strict[@]}" -fsyntax-only all.c
    c++ -std=c++11 -pedantic-errors "${strict[@]}" -fsyntax-only -xc++ all.c
}

check_makefile() {
    local libraries
    for libraries in "-lascendcl" "-lacl_rt -lmsprofiler"; do
        # shellcheck disable=SC2086 # A list.
        cc "${strict[@]}" "$here/acl_program.c" -o program -Wl,-z,now -L"$home/lib64" $libraries -lruntime
        for directory in "$home/lib64" "$PREFIX/lib/distworker/cpu"; do
            diff <(LD_LIBRARY_PATH=$directory ./program) - <<<"Ascend910B1: copied on device 7 of 8"
        done
    done
}

# The benchmark checks its own results. No time is looked at.
check_benchmark() {
    local source=$here/../../benches/device
    cc "${strict[@]}" -shared -fPIC "$source/empty.c" -o empty.so
    c++ "${strict[@]}" -I"$PREFIX/include" "$source/streams.cpp" -o streams -L"$PREFIX/lib" -ldistworker -L"$home/lib64" -lruntime
    LD_LIBRARY_PATH=$PREFIX/lib:$home/lib64 ./streams empty.so 1
}

"check_$1"
