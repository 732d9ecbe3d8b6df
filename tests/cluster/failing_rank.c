/* A program of level 4 that leaves MPI to distworker, and whose rank 0 exits with the status that it is
 * given, long after the others have begun to exit. A rank says so if MPI_Finalize gets past distworker. */
#include <distworker/distworker.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int report(MPI_Comm comm, int key, void *value, void *unused) {
    (void)comm, (void)key, (void)value, (void)unused;
    puts("finalising"), fflush(stdout);
    return MPI_SUCCESS;
}

/* MPI_Finalize deletes the oldest attribute of MPI_COMM_SELF last. */
int MPI_Init_thread(int *argc, char ***argv, int wanted, int *level) {
    int key, code = PMPI_Init_thread(argc, argv, wanted, level);
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, report, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    return code;
}

int main(int argc, char **argv) {
    DistWorkerConfig config = {.size = sizeof config, .level = 4, .num_threads = 1};
    DistWorker *worker = NULL;
    DistStatus status = dist_worker_create(&config, &worker);
    if (!status) status = dist_worker_init(worker);
    dist_worker_destroy(worker);
    if (status) return status != DIST_SERVED;
    usleep(300000);
    return atoi(argv[argc - 1]);
}
