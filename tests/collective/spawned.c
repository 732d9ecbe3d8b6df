/* A group task for spawned children, which reach their communicator through a library of their own. */
#include <distworker/distworker.h>

int32_t sum_ranks(const DistCall *call) {
    int32_t own = (int32_t)call->rank + 1;
    DistCollective sum = {.size = sizeof sum, .dtype = DIST_INT32, .count = 1, .send = &own,
                          .recv = (int32_t *)call->args[0].ptr + call->rank};
    DistComm *comm;
    if (dist_call_comm(call, &comm) || dist_comm_run(comm, &sum, NULL))
        return dist_call_fail(call, dist_last_error());
    return 0;
}
