#!/usr/bin/env bash
# usage: misuse.sh COMPILER PREFIX
set -euo pipefail
source=$(dirname "$0")/misuse.cpp
limit=-fmax-errors=0
[[ $("$1" --version) != *clang* ]] || limit=-ferror-limit=0
errors=$(LC_ALL=C "$1" -std=c++17 -fsyntax-only "$limit" -I"$2/include" "$source" 2>&1 |
    grep -E 'error: static.assert') || true

status=0
while IFS= read -r message; do
    if ! grep -qF -- "$message" <<<"$errors"; then
        echo "the compiler did not say: $message"
        status=1
    fi
done < <(sed -n 's|.*// error: ||p' "$source")
exit "$status"
