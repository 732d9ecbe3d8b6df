/* A buffer goes back and forth between two ranks by MPI_Send. */
#include <mpi.h>
#include <string.h>

#include "timing.h"

static int rank;
static long *buffer;

static void bounce(size_t bytes) {
    for (size_t hop = 0; hop < 2 * (bytes == 8 ? HOPS : trips(bytes)); hop++) {
        if ((int)(hop % 2) == rank) {
            MPI_Send(buffer, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffer, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            ++*buffer;
        }
    }
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t i = 0; i <= sizeof SIZES / sizeof *SIZES; i++) {
        size_t bytes = i ? SIZES[i - 1] : 8, hops = 2 * (i ? trips(bytes) : HOPS);
        buffer = memset(aligned_alloc(4096, bytes + 4096 - bytes % 4096), 0, bytes);
        double each = best(bounce, bytes, hops);
        require(rank || *buffer == (long)hops * (ROUNDS + 1), "bounce");
        if (!rank) printf("%zu %g\n", bytes, each);
        free(buffer);
    }
    MPI_Finalize();
}
