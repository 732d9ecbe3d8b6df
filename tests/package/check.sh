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

# block FILE LANGUAGE N: the Nth fenced block in that language.
block() {
    awk -v fence="\`\`\`$2" -v wanted="$3" \
        '/^```/ { inside = $0 == fence && ++seen == wanted; next } inside' "$1"
}

check_tree() {
    local file
    for file in include/distworker/distworker.{h,hpp} lib/pkgconfig/distworker.pc \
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

check_find_package() {
    cp hello.c consumer
    cmake -S consumer -B build -DCMAKE_PREFIX_PATH="$prefix" -DVERSION="$version"
    cmake --build build
    greets build/hello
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
    diff <(block "$root/README.md" c 1) hello.c || fail "the README (<) does not show hello.c (>)"
}

# Every C and C++ block of the manual is a program that must succeed. Its ways to link hello.c work.
check_manual() {
    local page=$root/docs/c-and-cpp.md language compiler count i
    export LD_LIBRARY_PATH=$prefix/lib
    for language in c cpp; do
        compiler=("$CC" -std=c99)
        [[ $language == c ]] || compiler=("$CXX" -std=c++17)
        count=$(grep -cx "\`\`\`$language" "$page")
        for ((i = 1; i <= count; i++)); do
            block "$page" $language "$i" >"snippet.$language"
            "${compiler[@]}" "${strict[@]}" "snippet.$language" -Wl,--as-needed "${link[@]}" -ldl -o snippet
            ./snippet || fail "$language block $i of the manual"
        done
    done

    block "$page" cmake 1 >CMakeLists.txt
    cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix"
    cmake --build build
    greets build/hello

    ln -s "$prefix" link
    block "$page" sh 2 | PREFIX=$PWD/link bash -eu
    greets ./hello
}

"check_$1"
