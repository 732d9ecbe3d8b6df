/* The loop that times every contender. It prints "BYTES MICROSECONDS" for each size. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MOST_BYTES ((size_t)64 << 20)

typedef struct {
    int rank;
    float *send, *recv;
    /* Sums `count` floats over two ranks, `times` times, and returns when that is done. */
    void (*all_reduce)(void *user, const float *send, float *recv, size_t count, int times);
    void *user;
} Contender;

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void sweep(Contender it) {
    enum { BATCHES = 7 };
    static const size_t sizes[] = {8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20, MOST_BYTES};
    for (size_t index = 0; index < sizeof sizes / sizeof *sizes; index++) {
        size_t count = sizes[index] / sizeof(float);
        int times = 1 + (int)((16 << 20) / (sizes[index] + 8192));
        for (size_t at = 0; at < count; at++) it.send[at] = (float)(at % 1000 + it.rank), it.recv[at] = 0;
        it.all_reduce(it.user, it.send, it.recv, count, times);
        double each[BATCHES];
        for (int batch = 0; batch < BATCHES; batch++) {
            double began = microseconds();
            it.all_reduce(it.user, it.send, it.recv, count, times);
            each[batch] = (microseconds() - began) / times;
        }
        for (size_t at = 0; at < count; at++)
            if (it.recv[at] != (float)(at % 1000 * 2 + 1)) fprintf(stderr, "a wrong sum\n"), exit(1);
        qsort(each, BATCHES, sizeof *each, by_value);
        if (it.rank == 0) printf("%zu %.3f\n", sizes[index], each[BATCHES / 2]), fflush(stdout);
    }
}
