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
    exported() { nm -D --defined-only "$home/lib64/$1" | awk '$3 !~ /^dist_cpu_(run_kernel|acl_entries)$/ { print $3 }' | sort; }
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
    for libraries in "-lascendcl" "-lacl_rt -lmsprofiler -lprofapi -lacl_tdt_channel -lacl_tdt_queue"; do
        # shellcheck disable=SC2086 # A list.
        cc "${strict[@]}" "$here/acl_program.c" -o program -Wl,-z,now -L"$home/lib64" $libraries -lruntime
        for directory in "$home/lib64" "$PREFIX/lib/distworker/cpu"; do
            diff <(LD_LIBRARY_PATH=$directory ./program) - <<<"Ascend910B1: copied on device 7 of 8"
        done
    done
    local script
    for script in set_env.sh bin/setenv.bash; do
        # shellcheck disable=SC2016 # The inner shell expands it.
        [[ $(bash -euc 'source "$0" && ./program >/dev/null && echo "$ASCEND_HOME_PATH"' "$home/$script") == "$home" ]]
    done
}

# The simulator's name opens the same device, whichever is opened first.
check_simulator() {
    LD_LIBRARY_PATH=$PREFIX/lib/distworker/cpu python3 - <<'EOF'
from ctypes import CDLL, byref, c_void_p
simulator, runtime, stream = CDLL("libruntime_camodel.so"), CDLL("libruntime.so"), c_void_p()
assert simulator.rtStreamCreate(byref(stream), 0) == 0
assert runtime.rtStreamDestroy(stream) == 0
EOF
}

# The benchmark checks its own results. No time is looked at.
check_benchmark() {
    local source=$here/../../benches/device
    local kernel program
    for kernel in count spin; do
        cc "${strict[@]}" -shared -fPIC "$source/kernels.c" -o "$kernel.o"
        echo "{\"kernelName\": \"$kernel\", \"blockDim\": 1}" >"$kernel.json"
    done
    for program in streams data; do
        c++ "${strict[@]}" -I"$PREFIX/include" "$source/$program.cpp" -o "$program" -L"$PREFIX/lib" -ldistworker -L"$home/lib64" -lruntime
    done
    export LD_LIBRARY_PATH=$PREFIX/lib:$home/lib64
    ./streams count.o 1
    ./data . 1
}

"check_$1"
