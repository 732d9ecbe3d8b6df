// A library that uses OpenMP, as an extension module in a Python wheel does.
#include <omp.h>

/// Opens a region, and gives the number of its threads. Unless `threads` is 0, it sets that first.
extern "C" int team_size(int threads) {
    if (threads) omp_set_num_threads(threads);
    int count = 0;
#pragma omp parallel reduction(+ : count)
    count++;
    return count;
}

/// Calls `body` on the calling thread, inside a region.
extern "C" void inside_region(void (*body)()) {
#pragma omp parallel num_threads(2)
    if (omp_get_thread_num() == 0) body();
}
