#!/usr/bin/env bash
# exports.sh LIBRARY: it exports Concrete's names, that of dfr.h and no others, and finds all that it imports.
set -euo pipefail
dfr=_ZN4mlir12concretelang3dfr
expected=(
    _dfr_{make_ready_future,create_async_task,await_future,deallocate_future,start,stop,terminate}
    _dfr_{register_work_function,debug_get_node_id,debug_get_worker_id,debug_print_task,print_debug}
    dist_dfr_set_context_hooks __wrap_main _Z19_dfr_try_initializev _Z26_dfr_create_async_task_vecPFvzEPvmmz
    "$dfr"{17_dfr_set_requiredEb,12_dfr_set_jitEb,11_dfr_is_jitEv,16_dfr_set_use_ompEb}
    "$dfr"{12_dfr_use_ompEv,17_dfr_is_root_nodeEv,19_dfr_is_distributedEv}
    "$dfr"{17_dfr_register_libEPv,25_dfr_run_remote_schedulerEv}
)
diff <(nm -D --defined-only "$1" | awk '{ print $3 }' | sort) <(printf '%s\n' "${expected[@]}" | sort)
if ldd -r "$1" 2>&1 | grep -E 'undefined|not found'; then exit 1; fi
[[ $(readelf -d "$1") == *NODELETE* ]]
