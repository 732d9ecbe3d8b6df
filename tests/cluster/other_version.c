/* Preloaded into a rank, it changes the first digit of VERSION to 9 in all that the rank sends. */
#define _GNU_SOURCE
#include <mpi.h>
#include <string.h>

static const void *changed(const void *data, int bytes) {
    char *found = memmem(data, bytes, VERSION, strlen(VERSION));
    if (found) *found = '9';
    return data;
}

int MPI_Isend(const void *data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request *request) {
    return PMPI_Isend(changed(data, bytes), bytes, type, peer, tag, comm, request);
}

int MPI_Issend(const void *data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request *request) {
    return PMPI_Issend(changed(data, bytes), bytes, type, peer, tag, comm, request);
}
