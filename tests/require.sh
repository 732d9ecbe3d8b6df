# shellcheck shell=bash
# Sourced by the test scripts: finds the tools that they need, and installs those that are missing.

PATH=$PATH:${CARGO_HOME:-${HOME-}/.cargo}/bin

die() {
    echo "$0: $1" >&2
    exit 1
}

step() {
    printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

# install_packages PACKAGE...: from Debian's archive.
install_packages() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
    command -v apt-get >/dev/null || die "please install these, by their Debian names: $*"
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "please run as root: apt-get install $*"
        apt=(sudo "${apt[@]}")
    fi
    echo "Installing what is missing: $*"
    # One unreachable source fails the update, though the others may have all that is needed.
    "${apt[@]}" update || true
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null || die "could not install: $*"
}

# require COMMAND[:PACKAGE]...: installs the package of each command that is missing.
require() {
    local entry missing=()
    for entry; do
        command -v "${entry%:*}" >/dev/null || missing+=("${entry#*:}")
    done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

# Rust is the one thing that is left to the user: distributions have too old a version.
require_rust() {
    local needed found
    command -v cargo >/dev/null || die "cargo was not found: install Rust from https://rustup.rs"
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    found=$(cargo --version | cut -d' ' -f2) || die "cargo does not work: try 'rustup default stable'"
    printf '%s\n' "$needed" "$found" | sort --check=quiet --version-sort ||
        die "$(command -v cargo) is version $found, and $needed is needed: see https://rustup.rs"
    require cc:build-essential
}

require_mpi() {
    if ! { mpicc -E dropins/mpi/transport.c && command -v mpirun; } &>/dev/null; then
        install_packages libopenmpi-dev openmpi-bin
    fi
}

# sanitizer_runtime asan|tsan: prints the path of Rust's runtime for it, or ends the test as skipped.
sanitizer_runtime() {
    compgen -G "$(rustc --print target-libdir)/librustc*_rt.$1.a" && return
    echo "SKIPPED: this Rust has no $1; the one from https://rustup.rs has" >&2
    exit 77
}
