#!/usr/bin/env bash
# usage: check.sh NAME NATIVE_PREFIX [CTEST OPTION...]
# Runs check_NAME. What it builds is kept under Cargo's directory, in aarch64/.
set -euo pipefail
native=$(realpath "$2")
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
source tests/require.sh

triple=aarch64-unknown-linux-gnu
work=$(realpath -m "${CARGO_TARGET_DIR:-target}")/aarch64
prefix=$work/prefix
emulator=(qemu-aarch64 -L /usr/aarch64-linux-gnu)

if [[ $(uname -m) != x86_64 ]]; then
    echo "SKIPPED: it cross-builds from x86-64; here the other tests run on $(uname -m) itself"
    exit 77
fi
require_rust
require aarch64-linux-gnu-g++:g++-aarch64-linux-gnu qemu-aarch64:qemu-user
[[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup target add "$triple" ||
    die "please install Rust's standard library for $triple"
mkdir -p "$work"

# The whole tree, as a user would cross-build it, and the core suites against that.
check_build() {
    local cross=(--log-level=WARNING -DCMAKE_TOOLCHAIN_FILE="$PWD/cmake/aarch64-linux-gnu.cmake")
    cmake -S . -B "$work/library" "${cross[@]}" -DDISTWORKER_CARGO_TARGET_DIR="$work"
    cmake --build "$work/library"
    rm -rf "$prefix"
    cmake --install "$work/library" --prefix "$prefix" >/dev/null
    cmake -S tests -B "$work/tests" "${cross[@]}" -DCMAKE_PREFIX_PATH="$prefix" -DSUITES='collective;dfr;engine' \
        -DCMAKE_CXX_FLAGS=-DUNDER_QEMU -DCASE_TIMEOUT=300
    cmake --build "$work/tests" --parallel "$(nproc)"
}

# The libraries export the same on both, and the static one links and runs.
check_exports() {
    local file
    for file in "$prefix"/lib/{libdistworker.so.0,libdistworker_dfr.so,distworker/cpu/*.so}; do
        [[ $(readelf -h "$file") == *AArch64* ]] || die "$file is for another machine"
        diff <(nm -Dj --defined-only "$file") <(nm -Dj --defined-only "$native${file#"$prefix"}")
    done
    aarch64-linux-gnu-gcc c_examples/hello.c -I"$prefix/include" "$prefix/lib/libdistworker.a" -o "$work/hello"
    "${emulator[@]}" "$work/hello"
}

check_cases() {
    local pattern reason skipped=()
    while read -r pattern reason; do
        echo "SKIPPED $pattern: $reason"
        skipped+=("$pattern")
    done <tests/aarch64/skips
    # The kernel may not know how to run a foreign program.
    export DISTWORKER_CHILD=$work/child
    printf '#!/bin/sh\nexec %s "%s" "$@"\n' "${emulator[*]}" "$prefix/libexec/distworker-child" >"$DISTWORKER_CHILD"
    chmod +x "$DISTWORKER_CHILD"
    cd "$work/tests"
    ctest --output-on-failure --no-tests=error --parallel "$(nproc)" --label-exclude '^full$' \
        --exclude-regex "$(IFS='|' && echo "${skipped[*]}")" "$@"
}

# The assembly code behind --wrap=main.
check_wrapped_main() {
    local status=0
    "${emulator[@]}" "$work/tests/dfr/dfr_wrapped" argument || status=$?
    ((status == 42)) || die "the program ended with $status"
}

# The reductions' own tests pass, and their loops are vectorised.
check_neon() {
    local program=$work/neon instruction
    echo "#[path = \"$PWD/src/collective/kernels/mod.rs\"] mod kernels;" |
        rustc - --test --edition 2024 --cap-lints allow -C opt-level=3 --target "$triple" \
            -C linker=aarch64-linux-gnu-gcc -o "$program"
    aarch64-linux-gnu-objdump -d "$program" >"$program.s"
    for instruction in 'fadd\s+v.*\.4s' 'fmul\s+v.*\.2d' 'smax\s+v.*\.16b' fcvtl2 fcvtn2; do
        grep -qE "$instruction" "$program.s" || die "the reductions have no $instruction"
    done
    "${emulator[@]}" "$program"
}

"check_$1" "${@:3}"
