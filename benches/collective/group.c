/* group arena|private: the all-reduce of a group task on two chips, each on a CPU of its own. */
#define _GNU_SOURCE
#include <sched.h>
#include <string.h>

#include "comm.h"

static int32_t member(const DistCall *call) {
    DistComm *comm;
    check(dist_call_comm(call, &comm));
    char *memory = call->num_args ? call->args[0].ptr : aligned_alloc(4096, 2 * MOST_BYTES);
    sweep((Contender){(int)call->rank, (float *)memory, (float *)(memory + MOST_BYTES), all_reduce, comm});
    return 0;
}

int main(int argc, char **argv) {
    DistWorkerConfig config = {.size = sizeof config, .num_devices = 2};
    DistArg memory[2] = {{.bytes = 2 * MOST_BYTES, .access = DIST_OUT}, {.bytes = 2 * MOST_BYTES, .access = DIST_OUT}};
    DistTask task = {.size = sizeof task, .group_size = 2, .flags = DIST_TASK_SPLIT_ARGS, .args = memory,
                     .num_args = argc > 1 && !strcmp(argv[1], "arena") ? 2 : 0};
    DistWorker *worker;
    check(dist_worker_create(&config, &worker));
    check(dist_worker_register(worker, "sweep", member, NULL, &task.callable_id));
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (uint32_t cpu = 0, chip = 0; cpu < CPU_SETSIZE && chip < 2; cpu++)
        if (CPU_ISSET(cpu, &allowed)) check(dist_worker_set_affinity(worker, DIST_WORKER_CHIP, chip++, &cpu, 1));
    check(dist_worker_init(worker));
    check(dist_worker_submit(worker, &task, NULL));
    check(dist_worker_drain(worker));
    dist_worker_destroy(worker);
}
