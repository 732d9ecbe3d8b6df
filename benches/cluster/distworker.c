/* The same work at level 4, and what it costs the rank that submits. */
#include <distworker/distworker.h>
#include <string.h>
#include <unistd.h>

#include "timing.h"

enum { COUNT, TALLY, INCREMENT, RELAX };
enum { ROWS = 256, WIDTH = 4096, STEPS = 100 };

static DistWorker *worker;
static long cells[TASKS], links, runs, *buffer;

static void check(DistStatus status) { require(status == DIST_OK, dist_last_error()); }

static int32_t count(const DistCall *call) { return (void)call, runs++, 0; }
static int32_t tally(const DistCall *call) { return *(long *)call->args[0].ptr = runs, 0; }
static int32_t increment(const DistCall *call) { return ++*(long *)call->args[0].ptr, 0; }

static int32_t relax(const DistCall *call) {
    const double *from = call->args[0].ptr;
    double *to = call->args[1].ptr;
    for (size_t i = 0; i < ROWS * WIDTH; i++) to[i] = (from[i] + from[i + WIDTH] + from[i + 2 * WIDTH]) / 3;
    return 0;
}

static void submit(uint32_t host, int32_t callable, size_t num_args, DistArg *args) {
    check(dist_worker_submit(worker, &(DistTask){.size = sizeof(DistTask), .worker_type = DIST_WORKER_THREAD,
        .callable_id = callable, .args = args, .num_args = num_args, .flags = DIST_TASK_ON_HOST, .host = host}, NULL));
}

static void update(uint32_t host, int32_t callable, long *start, size_t bytes) {
    submit(host, callable, 1, &(DistArg){.ptr = start, .bytes = bytes, .access = DIST_INOUT});
}

static void empty(size_t tasks) {
    for (size_t i = 0; i < tasks; i++) submit(1, COUNT, 0, NULL);
    check(dist_worker_drain(worker));
}

static void chain(size_t tasks) {
    for (size_t i = 0; i < tasks; i++) update(1, INCREMENT, &links, sizeof links);
    check(dist_worker_drain(worker));
}

static void with_cells(size_t tasks) {
    for (size_t i = 0; i < tasks; i++) update(1, INCREMENT, &cells[i], sizeof *cells);
    check(dist_worker_drain(worker));
}

static void bounce(size_t bytes) {
    for (size_t hop = 0; hop < 2 * (bytes == 8 ? HOPS : trips(bytes)); hop++) update((hop + 1) % 2, INCREMENT, buffer, bytes);
    check(dist_worker_drain(worker));
}

static DistHostInfo info(uint32_t host) {
    DistHostInfo found = {.size = sizeof found};
    check(dist_worker_host_info(worker, host, &found));
    return found;
}

/* Each rank has half of the rows. Returns the bytes that have been sent so far. */
static uint64_t stencil(double *grids, size_t cells_each, size_t steps) {
    for (size_t step = 0; step < steps; step++) {
        for (uint32_t host = 0; host < 2; host++) {
            double *from = grids + step % 2 * cells_each + host * ROWS * WIDTH;
            double *to = grids + (step + 1) % 2 * cells_each + (host * ROWS + 1) * WIDTH;
            submit(host, RELAX, 2, (DistArg[]){{.ptr = from, .bytes = (ROWS + 2) * WIDTH * sizeof *from, .access = DIST_IN},
                                               {.ptr = to, .bytes = ROWS * WIDTH * sizeof *to, .access = DIST_OUT}});
        }
    }
    check(dist_worker_drain(worker));
    return info(0).bytes_sent + info(1).bytes_sent;
}

static void measure_halos(void) {
    const size_t cells_each = (2 * ROWS + 2) * WIDTH;
    void *grids;
    check(dist_worker_alloc(worker, 2 * cells_each * sizeof(double), &grids));
    check(dist_worker_set_residence(worker, grids, 2 * cells_each * sizeof(double), DIST_RESIDENCE_RESIDENT));
    const uint64_t spread = stencil(grids, cells_each, 2);
    printf("moved %g\nhalos %zu\n", (double)(stencil(grids, cells_each, STEPS) - spread) / STEPS, 2 * WIDTH * sizeof(double));
    check(dist_worker_free(worker, grids));
}

/* The ranks are on one machine, so this one can read the other's clock. */
static void measure_idleness(void) {
    clockid_t other;
    require(clock_getcpuclockid(info(1).pid, &other) == 0, "the other rank's clock");
    usleep(200000);
    const double ours = seconds(CLOCK_PROCESS_CPUTIME_ID), theirs = seconds(other);
    sleep(1);
    printf("idle0 %g\nidle1 %g\n", 100 * (seconds(CLOCK_PROCESS_CPUTIME_ID) - ours), 100 * (seconds(other) - theirs));
}

static void measure(const char *name, void (*round)(size_t)) {
    const double start = seconds(CLOCK_PROCESS_CPUTIME_ID), each = best(round, TASKS, TASKS);
    printf("%s %g\n%s.cpu %g\n", name, each, name, (seconds(CLOCK_PROCESS_CPUTIME_ID) - start) * 1e9 / TASKS / (ROUNDS + 1));
}

static double measure_bounce(size_t bytes, size_t hops) {
    buffer = memset(aligned_alloc(4096, bytes + 4096 - bytes % 4096), 0, bytes);
    const double each = best(bounce, bytes, hops);
    require(*buffer == (long)hops * (ROUNDS + 1), "bounce");
    free(buffer);
    return each;
}

static void measure_all(void) {
    measure("empty", empty);
    measure("chain", chain);
    measure("cell", with_cells);
    update(1, TALLY, &runs, sizeof runs);
    check(dist_worker_drain(worker));
    require(runs == TASKS * (ROUNDS + 1) && links == runs && cells[TASKS - 1] == ROUNDS + 1, "the small tasks");
    printf("8 %g\n", measure_bounce(8, 2 * HOPS));
    for (size_t i = 0; i < sizeof SIZES / sizeof *SIZES; i++)
        printf("%zu %g\n", SIZES[i], measure_bounce(SIZES[i], 2 * trips(SIZES[i])));
    measure_halos();
    measure_idleness();
}

int main(int argc, char **argv) {
    DistWorkerConfig config = {.size = sizeof config, .level = 4, .num_threads = 1, .flags = DIST_CONFIG_EXIT_WHEN_SERVED};
    const DistTaskFn functions[] = {count, tally, increment, relax};
    check(dist_worker_create(&config, &worker));
    for (int32_t i = 0, id; i <= RELAX; i++) check(dist_worker_register(worker, (char[]){(char)('a' + i), 0}, functions[i], NULL, &id));
    check(dist_worker_init(worker));

    if (wants_only_hops(argc, argv)) printf("ns_per_task %g\n", measure_bounce(8, 2 * HOPS));
    else measure_all();
    dist_worker_destroy(worker);
}
