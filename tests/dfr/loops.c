/* A circuit with OpenMP loops, which openmp.cpp opens as a host would. */
#include <omp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <unistd.h>

static atomic_int busy;
/* The most threads that have been in regions at once. */
atomic_int peak;

/* Gives the size of its team. */
void region(uint64_t *out, const uint64_t *in) {
    (void)in;
#pragma omp parallel
    {
        const int now = ++busy;
        for (int seen = peak; seen < now && !atomic_compare_exchange_weak(&peak, &seen, now);) {}
        usleep(2000);
#pragma omp barrier
        --busy;
        if (omp_get_thread_num() == 0) *out = omp_get_num_threads();
    }
}

void *_dfr_await_future(void *future);

/* Awaits a future, whose address may come late, and then does the same. */
void await_then_region(uint64_t *out, _Atomic(void *) *other) {
    while (!*other) usleep(100);
    region(out, _dfr_await_future(*other));
}
