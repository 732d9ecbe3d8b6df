/* The all-reduce of a communicator with one rank on each host, so that MPI carries everything. Run it
 * with two ranks of Open MPI. */
#include "comm.h"

int main(void) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) return fputs("start this with mpirun\n", stderr), 1;
    DistCommConfig config = {.size = sizeof config, .name = "sweep", .rank = (uint32_t)atoi(rank), .num_ranks = 2,
                             .flags = DIST_COMM_MPI, .host_name = rank};
    DistComm *comm;
    check(dist_comm_join(&config, &comm));
    sweep((Contender){atoi(rank), aligned_alloc(4096, MOST_BYTES), aligned_alloc(4096, MOST_BYTES), all_reduce, comm});
    dist_comm_destroy(comm);
}
