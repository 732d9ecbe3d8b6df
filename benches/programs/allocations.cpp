#include "allocations.hpp"

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

#include "harness.hpp"

namespace {

/// Null unless counting, so that timed runs share no counter.
std::atomic<uint64_t> *counter;

void *counted(void *memory) {
    if (counter) counter->fetch_add(1, std::memory_order_relaxed);
    return memory;
}

}  // namespace

void start_counting_allocations() {
    counter = new (map_memory(sizeof *counter, true)) std::atomic<uint64_t>(0);
}

uint64_t allocations() { return counter->load(); }

// A program's definitions take the place of glibc's in every library that it loads.
extern "C" {

void *__libc_malloc(size_t);
void *__libc_calloc(size_t, size_t);
void *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) noexcept { return counted(__libc_malloc(bytes)); }
void *calloc(size_t count, size_t bytes) noexcept { return counted(__libc_calloc(count, bytes)); }
void *realloc(void *old, size_t bytes) noexcept { return counted(__libc_realloc(old, bytes)); }

void *aligned_alloc(size_t alignment, size_t bytes) noexcept {
    return counted(__libc_memalign(alignment, bytes));
}

int posix_memalign(void **out, size_t alignment, size_t bytes) noexcept {
    *out = aligned_alloc(alignment, bytes);
    return *out ? 0 : ENOMEM;
}
}
