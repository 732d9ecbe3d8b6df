/* The all-reduce of a DistComm, for the contenders that have one. */
#pragma once

#include <distworker/distworker.h>

#include "sweep.h"

static void check(DistStatus status) {
    if (status != DIST_OK) fprintf(stderr, "%s\n", dist_last_error()), exit(1);
}

static void all_reduce(void *comm, const float *send, float *recv, size_t count, int times) {
    DistCollective sum = {.size = sizeof sum, .count = count, .send = send, .recv = recv};
    while (times--) check(dist_comm_run(comm, &sum, NULL));
}
