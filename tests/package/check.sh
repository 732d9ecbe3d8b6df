#!/usr/bin/env bash
# usage: check.sh NAME PREFIX
# Runs check_NAME outside the checkout, on a copy of PREFIX whose path has a space in it.
set -euo pipefail

here=$(dirname "$(readlink -f "$0")")
root=$(readlink -f "$here/../..")
original=$2
scratch=$(readlink -f "$(mktemp -d)")
trap 'rm -rf "$scratch"' EXIT
prefix="$scratch/moved prefix"
library=$prefix/lib/libdistworker.so.0
cp -a "$original" "$prefix"
cp -r "$here/consumer" "$root/c_examples/hello.c" "$scratch"
cp "$scratch/hello.c" "$scratch/consumer"
cd "$scratch"

unset LD_LIBRARY_PATH DISTWORKER_CHILD
export LC_ALL=C
version=$(sed -n 's/^#define DIST_VERSION_[A-Z]* //p' "$prefix/include/distworker/distworker.h" | paste -sd.)
greeting='2^8 = 256, 3^8 = 6561'
strict=(-Wall -Wextra -Werror -I"$prefix/include")
link=(-L"$prefix/lib" -ldistworker "-Wl,-rpath,$prefix/lib")

fail() {
    echo "FAILED: $1" >&2
    exit 1
}

same() {
    [[ $1 == "$2" ]] || fail "got '$1', not '$2'"
}

# The program works, and with the moved library, not the original.
greets() {
    [[ $(ldd "$1") == *"=> $prefix/"* ]] || fail "$1 does not load the moved library: $(ldd "$1")"
    local output
    output=$("$1")
    same "$output" "$greeting"
}

# works DIRECTORY TREE: the programs of consumer/, of either kind, use the files of TREE.
works() {
    local kind
    for kind in distworker distworker_static; do
        same "$("$1/hello-$kind")" "$greeting"
        same "$("$1/spawn-$kind" "$PWD/build/libplugin.so")" "$2/libexec/distworker-child"
        same "$("$1/device-$kind")" 42
    done
    is_static "$1/hello-distworker_static"
}

is_static() {
    [[ $(ldd "$1") != *libdistworker* ]] || fail "$1 loads the shared library"
}

# build OPTION...: of consumer/, in build/.
build() {
    cmake -S consumer -B build "$@"
    cmake --build build
}

check_tree() {
    local file
    for file in include/distworker/distworker.{h,hpp} lib/pkgconfig/distworker{,-static}.pc \
        lib/cmake/DistWorker/DistWorkerConfig{,Version}.cmake share/doc/distworker/LICENSE; do
        [[ -s $prefix/$file ]] || fail "$file is not installed"
    done
    [[ -x $prefix/libexec/distworker-child ]] || fail "distworker-child is not installed"
    same "$(readlink "$prefix/lib/libdistworker.so")" libdistworker.so.0
    if grep -rIF -e "$original" -e "$root/" "$prefix/lib"; then fail "a file names the build's paths"; fi
}

check_exports() {
    diff <(nm -D --defined-only "$library" | awk '{ print $3 }' | sort) \
        <("$CC" -E -P "$prefix/include/distworker/distworker.h" | grep -oE '\bdist_[a-z0-9_]+' | sort -u) ||
        fail "the exports (<) are not the functions of the header (>)"
}

check_dependencies() {
    local dynamic file
    dynamic=$(readelf -d "$library")
    [[ $dynamic == *'soname: [libdistworker.so.0]'* ]] || fail "the SONAME is wrong: $dynamic"
    [[ $dynamic == *NODELETE* ]] || fail "dlclose would unmap the library"
    for file in "$library" "$prefix/libexec/distworker-child"; do
        # Before glibc 2.34, dl, pthread and rt were separate parts of the C library.
        if readelf -d "$file" | grep NEEDED |
            grep -vE '\[(lib(c|m|gcc_s|dl|pthread|rt)\.so|ld-linux|ld64)'; then
            fail "$file needs more than the C runtime"
        fi
    done
}

# Each library and program of the tree $1, with a NUL after it.
binaries() {
    find "$1" -type f \( -name '*.so*' -o -path '*/libexec/*' \) -print0
}

# newer_imports FILE: what it imports in a version that glibc 2.28 lacks, with `w` first if it is weak.
newer_imports() {
    nm -D --undefined-only --with-symbol-versions "$1" | grep -E '@GLIBC_2\.(29|[3-9][0-9])' || true
}

# Nothing calls a function that glibc 2.28 lacks, so a build against that version links and loads.
# Later versions gave new symbol versions to these older functions.
check_glibc_symbols() {
    local file older='__libc_start_main|__isoc23_\w+|[fl]?stat(at)?(64)?|dl(addr1?|close|error|info|open|v?sym)'
    older+='|pthread_(attr_[gs]et\w+|create|detach|getattr_np|join|key_\w+|kill|mutex\w+|once|rwlock\w+|setname_np'
    older+='|[gs]etspecific|sigmask|[gs]etaffinity_np)|sem_(destroy|init|post|timedwait|trywait|wait)|shm_\w+'
    older+='|(exp2?|log2?|pow|fmod|hypot)f?'
    while IFS= read -r -d '' file; do
        if newer_imports "$file" | grep -vE "^ +w | ($older)@"; then fail "$file needs a glibc after 2.28"; fi
    done < <(binaries "$prefix")
}

# Built against a sysroot of glibc 2.28, everything loads with that version's own loader, and the CPU
# device runs a kernel in a spawned process.
check_old_glibc() {
    if ! command -v micromamba >/dev/null; then
        echo "skipped: the sysroot comes from conda-forge, and micromamba is not installed"
        exit 77
    fi
    local tools=${CARGO_TARGET_DIR:-$root/target}/glibc-2.28 platform=64 file
    [[ $(uname -m) == x86_64 ]] || platform=$(uname -m)
    [[ -x $tools/env/bin/patchelf ]] ||
        micromamba create -qy -p "$tools/env" -c conda-forge "sysroot_linux-$platform=2.28" libgcc patchelf
    local sysroot loader path loaded
    sysroot=$(echo "$tools"/env/*-conda-linux-gnu/sysroot)
    loader=$(echo "$sysroot"/lib64/ld-linux-*)
    path=$sysroot/lib64:$tools/env/lib
    cmake -S "$root" -B "$tools/build" -DCMAKE_SYSROOT="$sysroot" -DDISTWORKER_STATIC=OFF
    cmake --build "$tools/build"
    cmake --install "$tools/build" --prefix old
    while IFS= read -r -d '' file; do
        same "$(newer_imports "$file")" ""
        loaded=$(LD_TRACE_LOADED_OBJECTS=1 LD_WARN=1 LD_BIND_NOW=1 "$loader" --library-path "$path" "$file" 2>&1)
        [[ $loaded != *undefined* && $loaded != *'not found'* ]] || fail "$file does not load: $loaded"
    done < <(binaries old)
    local cc=("$tools/build/sysroot-cc" -Iold/include -Iold/lib/distworker/ascend/include)
    "${cc[@]}" hello.c -o hello -Lold/lib -ldistworker
    "${cc[@]}" -shared -fPIC "$root/tests/device/kernels.c" -o kernels.so
    "${cc[@]}" "$here/old_glibc.c" -o device -Lold/lib/distworker/cpu -lascendcl -lruntime
    for file in hello device old/libexec/distworker-child; do
        "$tools/env/bin/patchelf" --set-interpreter "$loader" "$file"
    done
    path+=:$PWD/old/lib:$PWD/old/lib/distworker/cpu
    same "$(LD_LIBRARY_PATH=$path ./hello)" "$greeting"
    same "$(LD_LIBRARY_PATH=$path ./device <kernels.so)" "glibc 2.28: 42"
}

check_find_package() {
    build -DCMAKE_PREFIX_PATH="$prefix" -DVERSION="$version"
    greets build/hello-distworker
    works build "$prefix"

    # Installed, a static program has no run path, and finds the tree around it.
    cmake --install build --prefix "$prefix"
    mv "$prefix" again
    same "$(again/bin/device-distworker_static)" 42
    "$CC" -Iagain/include -shared -fPIC consumer/plugin.c -Wl,-rpath,"$PWD/again/lib" -Lagain/lib -ldistworker -o plugin.so
    same "$(again/bin/spawn-distworker_static "$PWD/plugin.so")" "$PWD/again/libexec/distworker-child"
}

check_add_subdirectory() {
    rm -r "$prefix"
    build -DSOURCE="$root" -DDISTWORKER_CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target}"
    works build "$PWD/build/distworker"
}

# From the last commit, with nothing built before, and with the other common generator.
check_fetch_content() {
    rm -r "$prefix"
    if [[ ! -e $root/.git ]]; then
        echo "SKIPPED: the source is not a git checkout"
        exit 77
    fi
    (cd "$root" && source tests/require.sh && require git ninja:ninja-build)
    build -GNinja -DREPOSITORY="file://$root" -DCOMMIT="$(git -C "$root" rev-parse HEAD)"
    works build "$PWD/build/_deps/distworker-build"
    cmake --install build --prefix "$prefix"
    check_tree
    LD_LIBRARY_PATH=$prefix/lib works "$prefix/bin" "$prefix"
}

check_pkg_config() {
    export PKG_CONFIG_PATH=$prefix/lib/pkgconfig
    same "$(pkg-config --modversion distworker)" "$version"
    # As make would: pkg-config quotes its output for a shell.
    eval "\"\$CC\" hello.c $(pkg-config --cflags --libs distworker) -o hello"
    LD_LIBRARY_PATH=$prefix/lib greets ./hello
}

check_dlopen() {
    "$CC" "${strict[@]}" consumer/load.c -pthread -ldl -o load
    ./load "$library"
}

check_spawn() {
    "$CC" "${strict[@]}" -shared -fPIC consumer/plugin.c -o plugin.so
    "$CC" "${strict[@]}" consumer/spawn.c "${link[@]}" -o spawn
    same "$(./spawn "$PWD/plugin.so")" "$prefix/libexec/distworker-child"

    rm "$prefix/libexec/distworker-child"
    [[ $(./spawn "$PWD/plugin.so") == *distworker-child* ]] || fail "the missing program is not named"
    if ./spawn "$PWD/plugin.so"; then fail "a child was spawned from outside the tree"; fi
}

# Only the API is global, so that another Rust library can be in the same program.
check_static_symbols() {
    diff <(nm -g --defined-only "$prefix/lib/libdistworker.a" | awk 'NF == 3 { print $3 }' | sort) \
        <(nm -D --defined-only "$library" | awk '{ print $3 }' | sort) ||
        fail "the globals of the archive (<) are not the exports (>)"
    rustc --edition 2024 --crate-type staticlib consumer/other.rs
    echo '_Bool other_catches(void); int hello(void); int main(void) { return !other_catches() || hello(); }' >both.c
    "$CC" "${strict[@]}" -Dmain=hello -c hello.c
    local archives=("$prefix/lib/libdistworker.a" libother.a) first
    for first in 0 1; do
        "$CC" both.c hello.o "${archives[first]}" "${archives[1 - first]}" -lpthread -ldl -lm -o both
        same "$(./both)" "$greeting"
    done
}

# link_static ARGUMENT...
link_static() {
    eval "\"\$CC\" \"\$@\" $(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs distworker-static)"
}

check_static_pkg_config() {
    "$CC" "${strict[@]}" -shared -fPIC consumer/plugin.c -o plugin.so
    link_static hello.c -o hello
    link_static consumer/spawn.c -rdynamic -o spawn
    is_static spawn
    [[ $(./spawn "$PWD/plugin.so") == *"set DISTWORKER_CHILD"* ]] || fail "the remedy is not named"
    same "$(LD_LIBRARY_PATH=$prefix/lib ./spawn "$PWD/plugin.so")" "$prefix/libexec/distworker-child"
    rm -r "${prefix:?}/lib"
    same "$(./hello)" "$greeting"
}

# In somebody's plug-in, which is closed while the host goes on, and has a run path of its own.
check_static_in_a_library() {
    link_static -shared -fPIC -Dmain=run consumer/device.c -Wl,-rpath,"$prefix/lib" -o libuser.so
    is_static libuser.so
    "$CC" "${strict[@]}" consumer/load.c -pthread -ldl -o load
    ./load "$PWD/libuser.so"
    echo 'int run(void); int main(void) { return run(); }' | "$CC" -xc - -xnone "$PWD/libuser.so" -o host
    same "$(./host)" 42
}

check_c_header() {
    local standard
    printf '#include <distworker/distworker.h>\n%.0s' 1 2 >twice.c
    for standard in c99 c11; do
        "$CC" -std=$standard -pedantic-errors "${strict[@]}" -Wstrict-prototypes -Wundef -fsyntax-only twice.c hello.c
    done
    "$CXX" -std=c++11 -pedantic-errors "${strict[@]}" -fsyntax-only -xc++ twice.c
}

check_cpp_header() {
    local standard
    for standard in c++17 c++20; do
        "$CXX" -std=$standard -pedantic-errors "${strict[@]}" -Wshadow -Wconversion -Wsign-conversion \
            -Wold-style-cast -Wcast-qual -Wundef -fno-rtti -fsyntax-only "$root/c_examples/hello.cpp"
    done
}

check_readme() {
    [[ $(<"$root/README.md") == *"$(<hello.c)"* ]] || fail "the README does not show c_examples/hello.c"
}

"check_$1"
