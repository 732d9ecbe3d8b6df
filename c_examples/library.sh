# shellcheck shell=bash
# Sourced by the examples' scripts: where they build, and how they build the library.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
target=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
out=$target/c_examples

# shellcheck source=tests/require.sh
source "$root/tests/require.sh"
(cd "$root" && require_rust >&2)

# Leaves libdistworker.so.0 in $out.
build_library() {
    [[ -e $target/release/libdistworker.so ]] || echo "Building distworker; this takes a minute." >&2
    (cd "$root" && cargo build --quiet --release --locked --target-dir "$target" \
        --package distworker --lib --bins)

    # Cargo makes no file with the name that the loader looks for.
    mkdir -p "$out"
    [[ -L $out/libdistworker.so.0 ]] || ln -sf ../release/libdistworker.so "$out/libdistworker.so.0"
}
