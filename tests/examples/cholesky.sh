#!/usr/bin/env bash
# usage: cholesky.sh NAME PROGRAM
# Runs check_NAME in a directory of its own.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
run=$here/../../c_examples/run
cholesky=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

# solves TASKS COMMAND...
solves() {
    local output
    output=$("${@:2}") || fail "${*:2}: $output"
    echo "$output"
    awk -v tasks="$1" '/^backward error: [0-9]/ && $3 < 1e-13 || $0 == "tasks: " tasks { found++ }
        /^(time|speed-up): [0-9]/ { found++ } END { exit found != 4 }' <<<"$output" || fail "${*:2}"
}

# refuses PATTERN COMMAND...
refuses() {
    local output status=0
    output=$("${@:2}" 2>&1) || status=$?
    ((status == 1 || status == 2)) || fail "${*:2} ended with $status: $output"
    [[ $output =~ $1 ]] || fail "${*:2} did not say '$1': $output"
}

# dense ORDER [ROW]: a diagonally dominant matrix, unless ROW names a diagonal entry to make -1.
dense() {
    awk -v n="$1" -v bad="${2-0}" 'BEGIN {
        print "%%MatrixMarket matrix array integer symmetric"; print n, n
        for (j = 1; j <= n; j++) for (i = j; i <= n; i++)
            print (i != j ? (i * 7 + j * j) % 11 - 5 : i == bad ? -1 : 5 * n) }' >dense.mtx
}

check_sizes() {
    local order_and_tasks
    for order_and_tasks in 1:2 3:2 127:2 128:2 129:5 256:5 390:21; do
        dense "${order_and_tasks%:*}"
        solves "${order_and_tasks#*:}" "$cholesky" dense.mtx
    done
}

check_indefinite() {
    # Row 200 is in the second of four steps. The 10 tasks of the first step are not affected.
    dense 390 200
    refuses 'not positive definite: pivot 200 is -.* 10 of 21 tasks were cancelled' "$cholesky" dense.mtx
}

check_refusals() {
    refuses 'unsymmetric.mtx: the matrix is not symmetric' "$cholesky" "$here/fixtures/unsymmetric.mtx"
    refuses 'absent.mtx: No such file' "$cholesky" absent.mtx
    refuses 'Is a directory' "$cholesky" .
    printf '%s\n' '%%MatrixMarket matrix array real symmetric' '2 2' 1.7e308 1e308 1.7e308 >huge.mtx
    refuses overflowed "$cholesky" huge.mtx
}

check_script() {
    cp "$here/fixtures/springs.mtx" "my matrix.mtx"
    solves 2 "$run" "my matrix.mtx"
    solves 817 "$run"
    refuses 'absent.mtx: No such file' "$run" absent.mtx
    refuses usage "$run" one two
}

check_ranks() {
    dense 900
    # shellcheck source=tests/support/mpi.sh
    source "$here/../support/mpi.sh"
    # The generated matrix. A small one rightly stays on one host, which is sent two milliseconds of work at once.
    solves 817 mpirun -n 3 "$run" --level 4 | tee output
    awk '/^host [012]: [1-9][0-9]* tasks$/ { hosts++; tasks += $3 } END { exit hosts != 3 || tasks != 817 }' output ||
        fail "the hosts did not share the tasks"
    refuses 'absent.mtx: No such file' mpirun -n 2 "$run" absent.mtx --level 5
    solves 121 "$cholesky" --level 6 dense.mtx
    refuses 'level takes 3, 4, 5 or 6' "$cholesky" --level 44
}

check_missing_tools() {
    refuses "C compiler 'no-such-cc' was not found" env CC=no-such-cc "$run"
    mkdir bin
    ln -s "$(command -v dirname)" "$(command -v readlink)" "$(command -v realpath)" bin
    refuses 'cargo was not found' env PATH="$PWD/bin" CARGO_HOME="$PWD" "$BASH" "$run"
    printf '#!/bin/sh\necho cargo 1.65.0\n' >bin/cargo && chmod +x bin/cargo
    refuses 'bin/cargo is version 1.65.0, and 1.* is needed' env PATH="$PWD/bin:$PATH" "$run"
}

"check_$1"
