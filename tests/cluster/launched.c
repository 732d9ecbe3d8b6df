/* A program of level 4 that leaves MPI to distworker. It prints what came of `init`, and watches
 * through MPI's profiling interface which threads start and finalise MPI. */
#define _GNU_SOURCE
#include <distworker/distworker.h>
#include <dlfcn.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static long starter;

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *level) {
    starter = syscall(SYS_gettid);
    return ((int (*)(int *, char ***, int, int *))dlsym(RTLD_DEFAULT, "PMPI_Init_thread"))(argc, argv, wanted, level);
}

int MPI_Finalize(void) {
    if (starter == syscall(SYS_gettid)) puts("finalised by the thread that started it"), fflush(stdout);
    return ((int (*)(void))dlsym(RTLD_DEFAULT, "PMPI_Finalize"))();
}

int main(void) {
    DistWorkerConfig config = {.size = sizeof config, .level = 4, .num_threads = 1};
    DistWorker *worker = NULL;
    uint32_t hosts = 0;
    DistStatus status = dist_worker_create(&config, &worker);
    if (!status) status = dist_worker_init(worker);
    if (!status) status = dist_worker_num_hosts(worker, &hosts);
    if (!status) printf("%u hosts\n", hosts);
    else if (status != DIST_SERVED) puts(dist_last_error());
    dist_worker_destroy(worker);
    return 0;
}
