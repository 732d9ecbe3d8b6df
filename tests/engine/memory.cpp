// Promises 2 and 5: the arena, new buffers, scopes and the window.
#include <sys/mman.h>

#include "common.hpp"

namespace {

constexpr size_t MIB = 1 << 20;

Config small_arena(DistWorkerType type) { return pool(type, 2).set(&Config::arena_bytes, 4 * MIB); }

int *submit_fresh(Handle w, DistWorkerType type, size_t bytes, int value) {
    Task task(type, {fresh(bytes)}, [=](Call call) { *arg(call) = value; });
    w.submit(task);
    CHECK(task.args[0].ptr);
    return static_cast<int *>(task.args[0].ptr);
}

size_t resident_pages(void *ptr, size_t bytes) {
    size_t page = size_t(getpagesize()), count = 0;
    std::vector<unsigned char> flags(bytes / page - 1);
    CHECK_EQ(mincore(reinterpret_cast<void *>((uintptr_t(ptr) + page - 1) / page * page), flags.size() * page, flags.data()), 0);
    for (unsigned char flag : flags) count += flag & 1;
    return count;
}

}  // namespace

TYPED_CASE(is_zeroed_and_aligned_after_reuse) {
    Worker w(small_arena(type));
    for (int round = 0; round < 4; round++)
        for (size_t bytes : {size_t(1), size_t(100), size_t(4096), size_t(70001), 3 * MIB}) {
            char *buffer = w.alloc<char>(bytes);
            CHECK_EQ(uintptr_t(buffer) % 64, 0);
            CHECK(buffer[0] == 0 && std::memcmp(buffer, buffer + 1, bytes - 1) == 0);
            w.submit(Task(type, {out(buffer, bytes)}, [=](Call) { std::memset(buffer, 0xff, bytes); }));
            CHECK_OK(dist_worker_free(w, buffer));
        }
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().arena_in_use, 0);
}

CHILD_CASE(buffers_from_before_and_after_init_are_shared) {
    Worker w(pool(type, 1), UNSTARTED);
    int *early = w.alloc();
    *early = 5;
    w.init();
    int *late = w.alloc(8 * MIB) + 8 * MIB - 1;
    CHECK_OK(w.run(Task(type, {}, [=](Call) { *late = ++*early; })));
    CHECK(*early == 6 && *late == 6);
}

CASE(pages_are_committed_on_use) {
    Worker w(Config(1).set(&Config::arena_bytes, 512 * MIB));
    char *buffer = w.alloc<char>(256 * MIB);
    buffer[100 * MIB] = 1;
    size_t resident = resident_pages(buffer, 256 * MIB) * size_t(getpagesize());
    CHECK(resident > 0 && resident <= 8 * MIB);
}

TYPED_CASE(free_takes_effect_after_the_tasks_that_use_the_buffer) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc();
    uint64_t before = w.counters().arena_in_use;
    int *buffer = w.alloc(16);
    buffer[3] = 7;
    w.submit(gated(type, gate, {inout(result)}));
    w.submit(copy(type, buffer + 3, result));
    CHECK_OK(dist_worker_free(w, buffer));
    CHECK_EQ(w.counters().arena_in_use, before + 64);
    for (int i = 0; i < 10; i++) {
        int *other = w.alloc(16);
        CHECK(other != buffer);
        CHECK_OK(dist_worker_free(w, other));
    }
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*result, 7);
    CHECK_EQ(w.counters().arena_in_use, before);
}

TYPED_CASE(an_allocation_waits_for_memory_that_tasks_will_release) {
    Worker w(small_arena(type));
    Gate *gate = w.gate();
    char *first = w.alloc<char>(3 * MIB);
    w.submit(gated(type, gate, {inout(first, 3 * MIB)}));
    CHECK_OK(dist_worker_free(w, first));
    gate->await();
    Thread opener([=] { settle(), gate->open(); });
    w.alloc<char>(3 * MIB);
    CHECK_EQ(gate->opened, 1);
}

TYPED_CASE(an_allocation_that_can_never_fit_fails_at_once) {
    Worker w(small_arena(type));
    Gate *gate = w.gate();
    w.alloc<char>(2 * MIB);
    char *released = w.alloc<char>(MIB);
    w.submit(gated(type, gate, {inout(released, MIB)}));
    CHECK_OK(dist_worker_free(w, released));
    gate->await();
    for (size_t bytes : {5 * MIB, 3 * MIB}) {
        void *ptr = gate;
        CHECK_ERROR(dist_worker_alloc(w, bytes, &ptr), DIST_OUT_OF_MEMORY, "arena");
        CHECK(ptr == nullptr);
        CHECK_ERROR(w.try_submit(nop(type, {fresh(bytes)})), DIST_OUT_OF_MEMORY, "arena");
    }
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_refused_task_keeps_none_of_its_new_buffers) {
    Worker w(small_arena(THREAD));
    CHECK_STATUS(w.try_submit(nop(THREAD, {fresh(3 * MIB), fresh(3 * MIB)})), DIST_OUT_OF_MEMORY);
    CHECK_EQ(w.counters().arena_in_use, 0);
    CHECK_OK(w.run(nop(THREAD, {fresh(3 * MIB)})));
}

CASE(freed_neighbours_make_room_for_a_large_buffer) {
    Worker w(small_arena(THREAD));
    std::vector<void *> buffers;
    for (void *ptr; dist_worker_alloc(w, 1000, &ptr) == DIST_OK;) buffers.push_back(ptr);
    CHECK(buffers.size() > 3000);
    for (size_t start : {0, 1})
        for (size_t i = start; i < buffers.size(); i += 2) CHECK_OK(dist_worker_free(w, buffers[i]));
    w.alloc<char>(3 * MIB);
}

TYPED_CASE(a_new_buffer_lives_until_its_scope_and_its_readers_have_ended) {
    Worker w(pool(type, 2));
    Gate *gate = w.gate();
    int *result = w.alloc();
    uint64_t before = w.counters().arena_in_use;
    CHECK_OK(dist_worker_scope_begin(w));
    int *buffer = submit_fresh(w, type, 128, 11);
    CHECK_OK(w.drain());
    CHECK_EQ(*buffer, 11);
    w.submit(gated(type, gate, {inout(result)}));
    w.submit(copy(type, buffer, result));
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_EQ(w.counters().arena_in_use, before + 128);
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*result, 11);
    CHECK_EQ(w.counters().arena_in_use, before);
}

CASE(a_new_buffer_belongs_to_the_innermost_scope_and_an_allocation_to_none) {
    Worker w;
    int *unscoped = submit_fresh(w, THREAD, 64, 1);
    CHECK_OK(dist_worker_scope_begin(w));
    submit_fresh(w, THREAD, 128, 2);
    CHECK_OK(dist_worker_scope_begin(w));
    submit_fresh(w, THREAD, 256, 3);
    w.alloc<char>(512);
    CHECK_OK(w.drain());
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_EQ(w.counters().arena_in_use, 64 + 128 + 512);
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_EQ(w.counters().arena_in_use, 64 + 512);
    CHECK_EQ(*unscoped, 1);
    CHECK_OK(dist_worker_free(w, unscoped));
    CHECK_EQ(w.counters().arena_in_use, 512);
}

CASE(a_buffer_freed_inside_its_scope_is_not_freed_again) {
    Worker w;
    CHECK_OK(dist_worker_scope_begin(w));
    int *scoped = submit_fresh(w, THREAD, 64, 1);
    CHECK_OK(w.drain());
    CHECK_OK(dist_worker_free(w, scoped));
    int *successor = w.alloc(16);
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_EQ(w.counters().arena_in_use, 64);
    CHECK_OK(dist_worker_free(w, successor));
}

CASE(scopes_are_per_thread) {
    Worker w;
    CHECK_OK(dist_worker_scope_begin(w));
    Thread([&] {
        CHECK_STATUS(dist_worker_scope_end(w), DIST_INVALID_ARGUMENT);
        submit_fresh(w, THREAD, 64, 1);
    }).join();
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_OK(w.drain());
    CHECK_EQ(w.counters().arena_in_use, 64);
}

TYPED_CASE(a_stream_of_scopes_runs_in_a_small_arena) {
    Worker w(small_arena(type));
    int *sum = w.alloc();
    for (int i = 1; i <= 200; i++) {
        CHECK_OK(dist_worker_scope_begin(w));
        int *buffer = submit_fresh(w, type, MIB, i);
        w.submit(Task(type, {in(buffer), inout(sum)}, [](Call call) { *arg(call, 1) += *arg(call); }));
        CHECK_OK(dist_worker_scope_end(w));
    }
    CHECK_OK(w.drain());
    CHECK_EQ(*sum, 200 * 201 / 2);
}

TYPED_CASE(a_scope_may_be_larger_than_the_window) {
    Worker w(pool(type, 2).set(&Config::window, 4));
    int *buffers[2000];
    CHECK_OK(dist_worker_scope_begin(w));
    for (int i = 0; i < 2000; i++) buffers[i] = submit_fresh(w, type, 4, i);
    CHECK_OK(w.drain());
    for (int i = 0; i < 2000; i++) CHECK_EQ(*buffers[i], i);
    CHECK_OK(dist_worker_scope_end(w));
    CHECK_EQ(w.counters().arena_in_use, 0);
}

TYPED_CASE(a_full_window_makes_submit_wait) {
    Worker w(pool(type, 1).set(&Config::window, 8));
    Gate *gate = w.gate();
    int *x = w.alloc();
    w.submit(gated(type, gate, {inout(x)}));
    gate->await();
    Count accepted;
    Thread submitter([&] {
        for (int i = 0; i < 20; i++) w.submit(increment(type, x)), accepted.add();
    });
    accepted.await(7);
    settle();
    CHECK_EQ(accepted, 7);
    gate->open();
    submitter.join();
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 20);
}

TYPED_CASE(one_slow_task_does_not_hold_the_window) {
    Worker w(pool(type, 2).set(&Config::window, 8));
    Gate *gate = w.gate();
    int *x = w.alloc();
    w.submit(gated(type, gate));
    gate->await();
    for (int i = 0; i < 1000; i++) w.submit(increment(type, x));
    gate->open();
    CHECK_OK(w.drain());
    CHECK_EQ(*x, 1000);
}
