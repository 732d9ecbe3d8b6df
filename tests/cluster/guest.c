/* guest MODE: a program that has initialised MPI itself. MODE is threads, on 4 ranks, single or versions. */
#include <distworker/distworker.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, dist_last_error()), exit(1)))

static int rank;

static int32_t append_rank(const DistCall *call) {
    int *digits = call->args[0].ptr;
    *digits = 10 * *digits + rank;
    return 0;
}

static DistStatus start(MPI_Comm comm, DistWorker **worker) {
    DistWorkerConfig config = {.size = sizeof config, .level = 4, .num_threads = 1, .num_sub_workers = 1,
                               .flags = DIST_CONFIG_MPI, .mpi_comm = MPI_Comm_c2f(comm)};
    int32_t id;
    CHECK(dist_worker_create(&config, worker) == DIST_OK);
    CHECK(dist_worker_register(*worker, "append_rank", append_rank, NULL, &id) == DIST_OK);
    return dist_worker_init(*worker);
}

/* The even ranks make one worker and the odd ranks another, each led by its highest. */
static void in_halves(void) {
    MPI_Comm half;
    MPI_Request pending;
    int own_message = 0, sum;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    /* It would take any message that the library sent on this communicator. */
    MPI_Irecv(&own_message, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &pending);
    for (int round = 0; round < 2; round++) {
        DistWorker *worker;
        DistStatus status = start(half, &worker);
        CHECK(status == (rank >= 2 ? DIST_OK : DIST_SERVED));
        int digits = 0;
        for (uint32_t i = 0; i < 4 && status == DIST_OK; i++) {
            DistArg arg = {.ptr = &digits, .bytes = sizeof digits, .access = DIST_INOUT};
            DistTask task = {.size = sizeof task, .worker_type = i < 2 ? DIST_WORKER_SUB : DIST_WORKER_THREAD,
                             .args = &arg, .num_args = 1, .flags = DIST_TASK_ON_HOST, .host = i % 2};
            CHECK(dist_worker_submit(worker, &task, NULL) == DIST_OK);
        }
        if (status == DIST_OK) CHECK(dist_worker_drain(worker) == DIST_OK && digits == (rank == 2 ? 2020 : 3131));
        dist_worker_destroy(worker);
    }
    MPI_Send(&rank, 1, MPI_INT, rank / 2, 0, half);
    MPI_Wait(&pending, MPI_STATUS_IGNORE);
    MPI_Allreduce(&own_message, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(own_message == (rank ^ 2) && sum == 6);
}

static void refused(DistStatus status, const char *why) {
    DistWorker *worker;
    CHECK(start(MPI_COMM_WORLD, &worker) == status && strstr(dist_last_error(), why));
    dist_worker_destroy(worker);
}

int main(int argc, char **argv) {
    int is_threaded = strcmp(argv[1], "single") != 0, level;
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (strcmp(argv[1], "versions") == 0) refused(DIST_INVALID_ARGUMENT, "it has distworker 9.");
    else if (is_threaded) in_halves();
    else refused(DIST_SYSTEM_ERROR, "MPI_Init_thread");
    CHECK(MPI_Finalize() == MPI_SUCCESS);
    return 0;
}
