/* HcclAllReduce on the CPU device, stream included: two processes, each on a CPU of its own. */
#define _GNU_SOURCE
#include <distworker/cpu_stream.h>
#include <hccl/hccl.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sweep.h"

static aclrtStream stream;

static void check(int code) {
    if (code) fprintf(stderr, "%s\n", dist_cpu_last_error()), exit(1);
}

static void all_reduce(void *comm, const float *send, float *recv, size_t count, int times) {
    while (times--) check(HcclAllReduce((void *)send, recv, count, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, comm, stream));
    check(aclrtSynchronizeStream(stream));
}

int main(void) {
    HcclRootInfo root;
    check(HcclGetRootInfo(&root));
    int rank = fork() == 0, seen = 0, status = 0;
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && seen++ != rank) CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);

    HcclComm comm;
    void *send, *recv;
    check(aclrtSetDevice(rank) || aclrtCreateStream(&stream) || HcclCommInitRootInfo(2, &root, rank, &comm));
    check(aclrtMalloc(&send, MOST_BYTES, 0) || aclrtMalloc(&recv, MOST_BYTES, 0));
    sweep((Contender){rank, send, recv, all_reduce, comm});
    check(HcclCommDestroy(comm) || aclrtResetDevice(rank));
    if (rank == 0) wait(&status);
    return status != 0;
}
