/* What the three programs share. Each prints lines of a row's name and a figure. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TASKS = 100000, HOPS = 2000, ROUNDS = 5 };
static const size_t SIZES[] = {1 << 20, 16 << 20, 256 << 20};

static inline double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline void require(int is_true, const char *what) {
    if (is_true) return;
    fprintf(stderr, "wrong result: %s\n", what);
    exit(1);
}

/* The argument `hops` asks for nothing but the chain that changes rank, as benches/run reads it. */
static inline int wants_only_hops(int argc, char **argv) { return argc > 1 && strcmp(argv[1], "hops") == 0; }

/* How many times a buffer goes there and back in one round. */
static inline size_t trips(size_t bytes) { return ((size_t)256 << 20) / bytes; }

/* The least nanoseconds of a round, for each of `count`. The first round warms up. */
static inline double best(void (*round)(size_t), size_t size, size_t count) {
    double least = 1e30;
    for (int i = 0; i <= ROUNDS; i++) {
        double start = seconds(CLOCK_MONOTONIC);
        round(size);
        double taken = seconds(CLOCK_MONOTONIC) - start;
        if (i && taken < least) least = taken;
    }
    return least * 1e9 / (double)count;
}
