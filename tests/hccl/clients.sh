#!/usr/bin/env bash
# clients.sh exports|pyhccl ASCEND_HOME: checks the installed libhccl.so from outside.
set -euo pipefail
home=${2:?usage: clients.sh exports|pyhccl ASCEND_HOME}
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
source python/environment.sh

check_exports() {
    diff <(nm -Dj --defined-only "$home/lib64/libhccl.so" | sort) \
        <(grep -E '^(HcclResult|uint32_t|const char)' "$home/include/hccl/hccl.h" | grep -oE 'Hccl\w+\(' | tr -d '(' | sort)
    [[ $home/lib64/libhcomm.so -ef $home/lib64/libhccl.so ]]
    if ldd -r "$home/lib64/libhccl.so" 2>&1 | grep -E 'undefined|not found'; then exit 1; fi
}

check_pyhccl() {
    make_environment "$target/pyhccl" pyhccl==0.1.0
    LD_LIBRARY_PATH=$home/lib64 "$target/pyhccl/bin/python" tests/hccl/pyhccl_ranks.py
}

"check_$1"
