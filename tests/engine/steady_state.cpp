// No allocation per task. This program's own malloc stands in front of the C library's, and counts
// the calls of every thread and every child.
#include <malloc.h>

#include "common.hpp"

namespace {

/// In the arena, and set before the children are forked.
std::atomic<std::atomic<uint64_t> *> allocations;

}  // namespace

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
static void count() {
    if (std::atomic<uint64_t> *counter = allocations) ++*counter;
}

extern "C" {
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t);

void *malloc(size_t bytes) noexcept { return count(), __libc_malloc(bytes); }
void *calloc(size_t items, size_t bytes) noexcept { return count(), __libc_calloc(items, bytes); }
void *realloc(void *ptr, size_t bytes) noexcept { return count(), __libc_realloc(ptr, bytes); }
int posix_memalign(void **ptr, size_t alignment, size_t bytes) noexcept {
    return count(), (*ptr = __libc_memalign(alignment, bytes)) ? 0 : ENOMEM;
}
}
#endif

namespace {

constexpr int TASKS = 10000, CELLS = 64;

struct Counted : Worker {
    int *cells = alloc(CELLS * 16);

    explicit Counted(DistWorkerType type) : Worker(pool(type, 2).set(&Config::window, 256), UNSTARTED) {
        allocations = alloc<std::atomic<uint64_t>>();
        init();
        if (*allocations == 0) skip("another malloc, such as a sanitizer's, is in use");
    }
    ~Counted() { allocations = nullptr; }

    int *cell(int i) const { return cells + i % CELLS * 16; }

    /// Pools grow to the most that was ever in flight, which depends on timing. So this looks for
    /// one round of TASKS tasks that allocates next to nothing; a cost per task would spoil them all.
    template <class Round>
    void check_steady(Round round, Here here = {}) {
        for (int rounds = 1;; rounds++) {
            uint64_t before = *allocations;
            round();
            CHECK_OK(dist_worker_drain(raw));
            uint64_t made = *allocations - before;
            if (made <= TASKS / 500) return;
            if (rounds == 8) fail(here.file, here.line, "%d tasks made %llu allocations", TASKS, (unsigned long long)made);
        }
    }

    template <class Point>
    void check_stream(Task task, Point point, Here here = {}) {
        check_steady([&] {
            for (int i = 0; i < TASKS; i++) point(task.args.data(), i), submit(task);
        }, here);
    }
};

}  // namespace

TYPED_CASE(independent_tasks_and_a_chain) {
    Counted w(type);
    w.check_stream(nop(type), [](DistArg *, int) {});
    w.check_stream(increment(type, w.cells), [](DistArg *, int) {});
}

TYPED_CASE(a_stencil) {
    Counted w(type);
    w.check_stream(nop(type, {in(w.cells), in(w.cells), in(w.cells), out(w.cells)}), [&](DistArg *args, int i) {
        int row = i / 32 % 2 * 32;
        for (int k = 0; k < 3; k++) args[k].ptr = w.cell(row + (i + k + 31) % 32);
        args[3].ptr = w.cell(32 - row + i % 32);
    });
}

TYPED_CASE(tiles) {
    Counted w(type);
    w.check_stream(nop(type, {tile(w.cells, 32, 4, 256, DIST_IN), tile(w.cells, 32, 4, 256, DIST_INOUT)}), [&](DistArg *args, int i) {
        for (int k = 0; k < 2; k++) args[k].ptr = w.cells + (i + 5 * k) % 8 * 8 + (i + 5 * k) / 8 % 4 * 256;
    });
}

TYPED_CASE(submit_and_wait) {
    Counted w(type);
    Task task = increment(type, w.cells);
    w.check_steady([&] {
        for (int i = 0; i < TASKS; i++) CHECK_OK(dist_worker_wait(w, w.submit(task), 0));
    });
}

CHILD_CASE(staged_arguments) {
    Counted w(type);
    int heap[CELLS] = {};
    w.check_stream(increment(type, heap), [&](DistArg *args, int i) { args[0].ptr = heap + i % CELLS; });
}

TYPED_CASE(replayed_tasks) {
    Counted w(type);
    DistGraph *graph = nullptr;
    CHECK_OK(dist_worker_capture_begin(w));
    for (int i = 0; i < TASKS / 4; i++) w.submit(increment(type, w.cell(i)));
    CHECK_OK(dist_worker_capture_end(w, &graph));
    w.check_steady([&] {
        for (int i = 0; i < 4; i++) CHECK_OK(dist_graph_launch(graph, nullptr, nullptr, 0, nullptr));
    });
    dist_graph_destroy(graph);
}
