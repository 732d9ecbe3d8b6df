/* MPI_Allreduce. Run it with two ranks. */
#include <mpi.h>

#include "sweep.h"

static void all_reduce(void *user, const float *send, float *recv, size_t count, int times) {
    (void)user;
    while (times--) MPI_Allreduce(send, recv, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sweep((Contender){rank, aligned_alloc(4096, MOST_BYTES), aligned_alloc(4096, MOST_BYTES), all_reduce, NULL});
    return MPI_Finalize();
}
