/* The small tasks on StarPU-MPI. As it requires, both ranks insert every task. */
#include <starpu_mpi.h>

#include "timing.h"

static int rank;
static long cells[TASKS], runs;
static starpu_data_handle_t handles[TASKS], chained;

static void count(void **buffers, void *argument) { (void)buffers, (void)argument, runs++; }
static void increment(void **buffers, void *argument) { (void)argument, ++*(long *)STARPU_VARIABLE_GET_PTR(buffers[0]); }

static struct starpu_codelet counter = {.cpu_funcs = {count}};
static struct starpu_codelet incrementer = {.cpu_funcs = {increment}, .nbuffers = 1, .modes = {STARPU_RW}};

static void finish(void) {
    starpu_mpi_wait_for_all(MPI_COMM_WORLD);
    starpu_mpi_barrier(MPI_COMM_WORLD);
}

static void empty(size_t tasks) {
    for (size_t i = 0; i < tasks; i++) starpu_mpi_task_insert(MPI_COMM_WORLD, &counter, STARPU_EXECUTE_ON_NODE, 1, 0);
    finish();
}

static void with_cells(size_t tasks) {
    for (size_t i = 0; i < tasks; i++)
        starpu_mpi_task_insert(MPI_COMM_WORLD, &incrementer, STARPU_RW, handles[i], STARPU_EXECUTE_ON_NODE, 1, 0);
    finish();
}

/* Rank 1 owns the cell, so nothing moves. */
static void chain(size_t tasks) {
    for (size_t i = 0; i < tasks; i++) starpu_mpi_task_insert(MPI_COMM_WORLD, &incrementer, STARPU_RW, chained, 0);
    finish();
}

/* StarPU's time for a hop grows with the hops in flight, so it is given a batch at a time. */
enum { BATCH = 20 };

static void bounce(size_t hops) {
    for (size_t i = 0; i < hops; i++) {
        starpu_mpi_task_insert(MPI_COMM_WORLD, &incrementer, STARPU_RW, handles[0], STARPU_EXECUTE_ON_NODE, (int)(i + 1) % 2, 0);
        if ((i + 1) % BATCH == 0) starpu_mpi_wait_for_all(MPI_COMM_WORLD);
    }
    finish();
}

static void share(starpu_data_handle_t *handle, long *cell, int tag, int owner) {
    starpu_variable_data_register(handle, rank == owner ? STARPU_MAIN_RAM : -1, rank == owner ? (uintptr_t)cell : 0, sizeof *cell);
    starpu_mpi_data_register(*handle, tag, owner);
}

static void measure_hops(size_t hops) {
    share(&handles[0], &cells[0], 0, 0);
    const double each = best(bounce, hops, hops);
    starpu_data_unregister(handles[0]);
    require(rank || cells[0] == (long)hops * (ROUNDS + 1), "the chain");
    if (!rank) printf("ns_per_task %g\n", each);
}

static void measure_all(size_t few) {
    long links = 0;
    for (size_t i = 0; i < few; i++) share(&handles[i], &cells[i], (int)i, 0);
    share(&chained, &links, TASKS, 1);
    double figures[] = {best(empty, TASKS, TASKS), best(chain, TASKS, TASKS), best(with_cells, few, few), best(bounce, few / 10, few / 10)};
    for (size_t i = 0; i < few; i++) starpu_data_unregister(handles[i]);
    starpu_data_unregister(chained);
    require(!rank || (runs == TASKS * (ROUNDS + 1) && links == runs), "empty and chain");
    require(rank || (cells[few - 1] == ROUNDS + 1 && cells[0] == (long)(few / 10 + 1) * (ROUNDS + 1)), "cells");
    if (!rank) printf("empty %g\nchain %g\ncell %g\n8 %g\n", figures[0], figures[1], figures[2], figures[3]);
}

int main(int argc, char **argv) {
    require(starpu_mpi_init_conf(&argc, &argv, 1, MPI_COMM_WORLD, NULL) == 0, "init");
    starpu_mpi_comm_rank(MPI_COMM_WORLD, &rank);
    /* Where it is slow, it is given less of the work that waits for messages. */
    if (wants_only_hops(argc, argv)) measure_hops(HOPS / 10);
    else measure_all(argc > 1 ? strtoul(argv[1], NULL, 10) : HOPS);
    starpu_mpi_shutdown();
}
