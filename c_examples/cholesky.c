/* Solves Ax = b by tiled Cholesky on two chip processes, and checks x in a sub worker.
 *
 * solve() is the textbook's serial loop. It says only which tiles each step reads and writes:
 * distworker finds from that what may run at once. From level 4 on, every MPI rank is a host with
 * two chips, and the tiles follow the tasks. Usage: cholesky [--level N] [FILE.mtx] */

#define _POSIX_C_SOURCE 200809L

#include <distworker/distworker.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"
#include "matrix.h"

#define TOLERANCE 1e-12

/* The tasks. Each is given its arguments as its own process sees them. */

static Block block(const DistCall *call, size_t index) {
    DistArg arg = call->args[index];
    return (Block){arg.ptr, arg.rows, arg.bytes / sizeof(double), arg.stride / sizeof(double)};
}

static int32_t factor_task(const DistCall *call) {
    Block a = block(call, 0);
    size_t first_row = *(const size_t *)call->params, done = factor_tile(a);
    if (done == a.rows) return 0;
    char why[100];
    snprintf(why, sizeof why, "the matrix is not positive definite: pivot %zu is %g",
             first_row + done + 1, a.at[done * a.stride + done]);
    return dist_call_fail(call, why);
}

static int32_t divide_task(const DistCall *call) {
    divide_tile(block(call, 0), block(call, 1));
    return 0;
}

static int32_t update_task(const DistCall *call) {
    update_tile(block(call, 0), block(call, 1), block(call, 2));
    return 0;
}

static int32_t substitute_task(const DistCall *call) {
    substitute(block(call, 0), call->args[1].ptr);
    return 0;
}

static int32_t residual_task(const DistCall *call) {
    double *error = call->args[3].ptr;
    *error = backward_error(block(call, 0), call->args[1].ptr, call->args[2].ptr);
    return 0;
}

enum { FACTOR, DIVIDE, UPDATE, SUBSTITUTE, RESIDUAL, NUM_KINDS };
static struct {
    const char *name;
    DistTaskFn function;
    DistWorkerType where;
    int32_t id;
} kinds[NUM_KINDS] = {
    {"factor", factor_task, DIST_WORKER_CHIP, 0},
    {"divide", divide_task, DIST_WORKER_CHIP, 0},
    {"update", update_task, DIST_WORKER_CHIP, 0},
    {"substitute", substitute_task, DIST_WORKER_CHIP, 0},
    {"residual", residual_task, DIST_WORKER_SUB, 0},
};

/* The graph. */

static void die(const char *subject, const char *why) {
    fprintf(stderr, "%s: %s\n", subject, why);
    exit(1); /* the children and the arena go with this process */
}

static void check(DistStatus status) {
    if (status != DIST_OK) die("cholesky", dist_last_error());
}

static DistArg vector(double *x, size_t n, DistAccess access) {
    return (DistArg){.ptr = x, .bytes = n * sizeof *x, .access = access};
}

static DistArg whole(Block a, DistAccess access) {
    return (DistArg){.ptr = a.at, .bytes = a.cols * sizeof(double), .access = access,
                     .rows = a.rows, .stride = a.stride * sizeof(double)};
}

/* The tile whose corner is (i, j). Its rows interleave with its neighbours', and share no byte. */
static DistArg tile(Block a, size_t i, size_t j, DistAccess access) {
    size_t rows = a.rows - i < TILE ? a.rows - i : TILE, cols = a.cols - j < TILE ? a.cols - j : TILE;
    return whole((Block){a.at + i * a.stride + j, rows, cols, a.stride}, access);
}

/* Submits one step. Without a worker it calls the function instead: the plain loop. */
static void step(DistWorker *worker, int kind, size_t row, size_t num_args, DistArg *args) {
    if (worker) {
        DistTask task = {.size = sizeof task, .worker_type = kinds[kind].where,
                         .callable_id = kinds[kind].id, .args = args, .num_args = num_args,
                         .params = &row, .params_bytes = sizeof row};
        check(dist_worker_submit(worker, &task, NULL));
    } else {
        kinds[kind].function(&(DistCall){.args = args, .num_args = num_args, .params = &row});
    }
}

/* Replaces a by its factor, and x by the solution. */
static void solve(DistWorker *worker, Block a, double *x) {
    size_t n = a.rows;
    for (size_t k = 0; k < n; k += TILE) {
        step(worker, FACTOR, k, 1, (DistArg[]){tile(a, k, k, DIST_INOUT)});
        for (size_t j = k + TILE; j < n; j += TILE) {
            step(worker, DIVIDE, k, 2, (DistArg[]){tile(a, k, k, DIST_IN), tile(a, k, j, DIST_INOUT)});
        }
        for (size_t i = k + TILE; i < n; i += TILE) {
            for (size_t j = i; j < n; j += TILE) {
                step(worker, UPDATE, k, 3,
                     (DistArg[]){tile(a, k, i, DIST_IN), tile(a, k, j, DIST_IN),
                                 tile(a, i, j, DIST_INOUT)});
            }
        }
    }
    step(worker, SUBSTITUTE, 0, 2, (DistArg[]){whole(a, DIST_IN), vector(x, n, DIST_INOUT)});
}

/* The program. */

static DistCounters counters(DistWorker *worker) {
    DistCounters result = {.size = sizeof result};
    check(dist_worker_counters(worker, &result));
    return result;
}

/* Waits for all tasks. One that fails takes with it those that need its output. */
static void drain(DistWorker *worker) {
    if (dist_worker_drain(worker) == DIST_OK) return;
    fprintf(stderr, "cholesky: %s\n", dist_last_error());
    DistCounters count = counters(worker);
    fprintf(stderr, "cholesky: %llu of %llu tasks were cancelled\n",
            (unsigned long long)count.cancelled, (unsigned long long)count.submitted);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Solves Ax = b with u as the room for the factor, and returns the seconds that it took. */
static double timed_solve(DistWorker *worker, Block a, const double *b, Block u, double *x) {
    for (size_t i = 0; i < a.rows; i++) {
        memcpy(u.at + i * u.stride, a.at + i * a.stride, a.cols * sizeof(double));
    }
    memcpy(x, b, a.rows * sizeof *x);
    double start = now();
    solve(worker, u, x);
    if (worker) drain(worker);
    return now() - start;
}

static Block load(const char *path) {
    Matrix matrix;
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (path && !file) die(path, strerror(errno));
    if (!(file ? matrix_read(file, &matrix) : matrix_generate(2000, &matrix))) {
        die(path ? path : "cholesky", matrix.error);
    }
    if (file) fclose(file);
    return (Block){matrix.values, matrix.order, matrix.order, matrix.order};
}

static double *alloc(DistWorker *worker, size_t count) {
    void *memory;
    check(dist_worker_alloc(worker, count * sizeof(double), &memory));
    return memory;
}

static unsigned long long tasks_on(DistWorker *worker, uint32_t host) {
    DistHostInfo info = {.size = sizeof info};
    check(dist_worker_host_info(worker, host, &info));
    return info.tasks;
}

/* Returns the file, or NULL if none is named. */
static const char *parse(char **words, int32_t *level) {
    const char *path = NULL;
    for (; *words; words++) {
        if (strcmp(*words, "--level") == 0) {
            const char *digit = *++words;
            if (!digit || digit[0] < '3' || digit[0] > '6' || digit[1]) die("usage", "--level takes 3, 4, 5 or 6");
            *level = digit[0] - '0';
        } else if (path || strncmp(*words, "--", 2) == 0) {
            die("usage", "cholesky [--level N] [FILE.mtx]");
        } else {
            path = *words;
        }
    }
    return path;
}

int main(int argc, char **argv) {
    DistWorker *worker;
    DistWorkerConfig config = {.size = sizeof config, .num_devices = 2, .num_sub_workers = 1,
                               .flags = DIST_CONFIG_EXIT_WHEN_SERVED};
    const char *path = parse(argv + (argc > 0), &config.level);
    check(dist_worker_create(&config, &worker));
    for (int i = 0; i < NUM_KINDS; i++) {
        check(dist_worker_register(worker, kinds[i].name, kinds[i].function, NULL, &kinds[i].id));
    }
    check(dist_worker_init(worker)); /* other ranks than the first serve in here, and then exit */
    uint32_t hosts;
    check(dist_worker_num_hosts(worker, &hosts));

    Block a = load(path);
    size_t n = a.rows;

    /* The children use arena memory in place. A row is an odd number of cache lines, so that tiles
     * share no line and the rows of one tile do not compete for a cache set. */
    size_t stride = ((n + 7) / 8 | 1) * 8;
    Block u = {alloc(worker, n * stride), n, n, stride};
    double *b = alloc(worker, n), *x = alloc(worker, n), *plain_x = alloc(worker, n);
    for (size_t i = 0; i < n * n; i++) b[i / n] += a.at[i]; /* so x is all ones */

    /* The best of a few rounds each: in the first, the children fault the pages in. */
    double chips = INFINITY, plain = INFINITY, start = now();
    unsigned rounds = 0;
    unsigned long long earlier[hosts], shares[hosts];
    for (; rounds < 5 && (rounds < 2 || now() - start < 5); rounds++) {
        for (uint32_t i = 0; i < hosts; i++) earlier[i] = tasks_on(worker, i);
        chips = fmin(chips, timed_solve(worker, a, b, u, x));
        for (uint32_t i = 0; i < hosts; i++) shares[i] = tasks_on(worker, i) - earlier[i];
        plain = fmin(plain, timed_solve(NULL, a, b, u, plain_x));
    }
    unsigned long long tasks = counters(worker).submitted / rounds;

    /* `a` and `error` are ordinary memory, so they are copied to the sub worker and back. */
    double error = NAN;
    step(worker, RESIDUAL, 0, 4,
         (DistArg[]){whole(a, DIST_IN), vector(x, n, DIST_IN), vector(b, n, DIST_IN),
                     vector(&error, 1, DIST_OUT)});
    drain(worker);

    printf("matrix: %zu x %zu, in tiles of %d\n", n, n, TILE);
    printf("backward error: %.3e\n", error);
    printf("tasks: %llu\n", tasks);
    for (uint32_t i = 0; i < hosts && config.level >= 4; i++) printf("host %u: %llu tasks\n", i, shares[i]);
    printf("time: %.3f ms on %u chips, %.3f ms in a plain loop (best of %u)\n", chips * 1e3,
           2 * hosts, plain * 1e3, rounds);
    printf("speed-up: %.2f\n", plain / chips);
    if (isnan(error)) die("cholesky", "the arithmetic overflowed: scale the matrix down");
    if (error > TOLERANCE) die("cholesky", "the backward error is too large");
    if (memcmp(x, plain_x, n * sizeof *x)) die("cholesky", "the chips and the plain loop disagree");

    dist_worker_destroy(worker);
    free(a.at);
    return 0;
}
