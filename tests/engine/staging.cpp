// Promise 2: memory from outside the arena is copied to a child and back.
#include <sys/mman.h>

#include "common.hpp"

CHILD_CASE(is_copied_in_when_the_task_is_ready_and_out_before_its_successors) {
    Worker w(pool(type, 2));
    int x = 0;
    DistTaskId start = w.event(Task(CHIP, 0, {inout(&x)}));
    for (int digit = 2; digit <= 7; digit++) w.submit(append(digit % 3 ? type : THREAD, &x, digit));
    x = 1;
    w.complete(start);
    CHECK_OK(w.drain());
    CHECK_EQ(x, 1234567);
}

CHILD_CASE(arena_memory_is_not_copied) {
    Worker w(pool(type, 1));
    int *x = w.alloc();
    Gate *gate = w.gate();
    w.submit(Task(type, {out(x)}, [=](Call call) {
        CHECK(arg(call) == x);
        *x = 9;
        gate->pass();
    }));
    gate->await();
    CHECK_EQ(*x, 9);
    CHECK_EQ(w.counters().staging_in_use, 0);
    gate->open();
    CHECK_OK(w.drain());
}

CASE(a_thread_gets_the_memory_itself) {
    Worker w;
    int x = 0, *address = &x;
    CHECK_OK(w.run(Task(THREAD, {inout(&x)}, [=](Call call) { CHECK(arg(call) == address); })));
}

CHILD_CASE(overlapping_arguments_alias) {
    Worker w(pool(type, 1));
    int x[8] = {};
    CHECK_OK(w.run(Task(type, {inout(x, 4), in(x + 2, 4), out(x + 5, 1)}, [](Call call) {
        arg(call, 0)[2] = 7;
        arg(call, 2)[0] = 8;
        arg(call, 0)[0] = arg(call, 1)[0] * 10 + arg(call, 1)[3];
    })));
    CHECK(x[0] == 78 && x[2] == 7 && x[5] == 8);
}

CHILD_CASE(only_written_bytes_are_copied_back) {
    Worker w(pool(type, 1));
    char matrix[4][8] = {}, input = 1;
    Gate *gate = w.gate();
    w.submit(Task(type, {tile(&matrix[0][2], 2, 4, 8, DIST_OUT), in(&input)}, [=](Call call) {
        for (size_t row = 0; row < 4; row++) std::memset(arg<char>(call) + row * call->args[0].stride, 'T', 2);
        *arg<char>(call, 1) = 2;
        gate->pass();
    }));
    gate->await();
    for (auto &row : matrix) row[1] = row[4] = 'H';
    gate->open();
    CHECK_OK(w.drain());
    for (auto &row : matrix) CHECK(std::memcmp(row, "\0HTTH\0\0", 8) == 0);
    CHECK_EQ(input, 1);
}

CHILD_CASE(a_copy_keeps_the_alignment_of_the_original) {
    Worker w(pool(type, 1));
    alignas(64) char bytes[256] = {};
    CHECK_OK(w.run(Task(type, {in(bytes + 1, 3), inout(bytes + 8, 8), inout(bytes + 64, 64)}, [](Call call) {
        CHECK_EQ(uintptr_t(call->args[1].ptr) % 8, 0);
        CHECK_EQ(uintptr_t(call->args[2].ptr) % 64, 0);
    })));
}

CHILD_CASE(a_failed_task_is_not_copied_back) {
    Worker w(pool(type, 1));
    int x = 1;
    w.submit(Task(type, {inout(&x)}, [](Call call) { return *arg(call) = 2; }));
    CHECK_STATUS(w.drain(), DIST_TASK_FAILED);
    w.submit(Task(type, {inout(&x)}, [](Call call) { *arg(call) = 3, raise(SIGKILL); }));
    CHECK_STATUS(w.drain(), DIST_WORKER_DIED);
    CHECK_EQ(x, 1);
    CHECK_EQ(w.counters().staging_in_use, 0);
}

CHILD_CASE(read_only_memory_can_be_an_input) {
    Worker w(pool(type, 1));
    static const int constant = 42;
    int result = 0;
    CHECK_OK(w.run(copy(type, &constant, &result)));
    CHECK_EQ(result, 42);
}

CHILD_CASE(has_a_pool_of_its_own) {
    Worker w(pool(type, 1).set(&Config::arena_bytes, 1 << 20));
    for (void *ptr; dist_worker_alloc(w, 4096, &ptr) == DIST_OK;) {}
    std::vector<int> heap(1 << 19, 1);
    CHECK_OK(w.run(Task(type, {inout(heap.data(), heap.size())}, [](Call call) { arg(call)[(1 << 19) - 1]++; })));
    CHECK_EQ(heap.back(), 2);
}

CHILD_CASE(tasks_take_turns_in_a_small_pool) {
    Worker w(pool(type, 3).set(&Config::staging_bytes, 1 << 20));
    const size_t count = 100000;
    std::vector<int> heap(12 * count);
    for (size_t i = 0; i < 36; i++)
        w.submit(Task(type, {inout(heap.data() + i % 12 * count, count)}, [](Call call) {
            for (size_t k = 0; k < count; k++) arg(call)[k]++;
        }));
    CHECK_OK(w.drain());
    for (int value : heap) CHECK_EQ(value, 3);
    CHECK_EQ(w.counters().staging_in_use, 0);
}

CHILD_CASE(a_copy_that_can_never_fit_is_refused) {
    Worker w(pool(type, 1).set(&Config::staging_bytes, 1 << 20));
    std::vector<char> heap(2 << 20);
    CHECK_ERROR(w.try_submit(nop(type, {in(heap.data(), heap.size())})), DIST_OUT_OF_MEMORY, "staging");
    CHECK_OK(w.run(nop(THREAD, {in(heap.data(), heap.size())})));
    CHECK_OK(w.drain());
}

CHILD_CASE(no_copy_reaches_the_callers_own_shared_memory) {
    void *mapping = mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(mapping != MAP_FAILED);
    int *shared = static_cast<int *>(mapping);
    Worker w(pool(type, 2));
    for (int i = 0; i < 100; i++)
        w.submit(Task(type, {no_copy(inout(shared))}, [=](Call call) {
            CHECK(arg(call) == shared);
            ++*shared;
        }));
    CHECK_OK(w.drain());
    CHECK_EQ(*shared, 100);
}

TYPED_CASE(the_unwritten_part_of_an_output_keeps_its_bytes) {
    Worker w(pool(type, 2));
    Count *attempts = w.alloc<Count>();
    const auto check = [&](auto make) {
        std::vector<int> secret(16, 77), mine(16, 5);
        CHECK_OK(w.run(nop(type, {inout(secret.data(), 16)})));
        CHECK_OK(w.run(make(mine.data())));
        for (size_t i = 0; i < 16; i++) CHECK_EQ(mine[i], i == 0 ? 1 : 5);
    };
    const auto first = [](Call call) { call->rank == 0 ? void(*arg(call) = 1) : void(); };
    check([&](int *to) { return Task(type, {out(to, 16)}, first); });
    check([&](int *to) { return Task(type, {tile(to, 8, 4, 16, DIST_OUT)}, first); });
    check([&](int *to) { return Task(type, {out(to, 16)}, first).group(2); });
    check([&](int *to) { return Task(type, {out(to, 8), out(to + 8, 8)}, first).group(2).split(); });
    check([&](int *to) {
        return Task(type, {out(to, 16)}, [=](Call call) { return *arg(call) = 1, attempts->add() == 0; }).retries(1);
    });
}

CHILD_CASE(padding_and_the_gaps_of_tiles_hold_nothing_of_other_tasks) {
    Worker w(pool(type, 1).set(&Config::staging_bytes, 1 << 20));
    alignas(64) static char secret[1 << 20], zeros[1 << 20];
    std::memset(secret, 77, sizeof secret);
    // Looks at every cache line from the first byte of the argument to its last.
    const auto spy = [](Call call) {
        const DistArg &it = call->args[0];
        const uintptr_t end = uintptr_t(it.ptr) + (it.rows ? it.rows - 1 : 0) * it.stride + it.bytes;
        for (uintptr_t at = uintptr_t(it.ptr) / 64 * 64; at < (end + 63) / 64 * 64; at++)
            if (*reinterpret_cast<const char *>(at)) return dist_call_fail(call, "another task's byte");
        return 0;
    };
    for (size_t bytes : {size_t(256), size_t(64 << 10), sizeof secret})
        for (const Task &earlier : {nop(type, {in(secret, bytes)}), failing(type, {inout(secret, bytes)}),
                                    nop(type, {tile(secret, 32, bytes / 64, 64, DIST_IN)})})
            for (const DistArg &later : {out(zeros + 9, bytes - 50), tile(zeros + 40, 8, bytes / 64, 64, DIST_OUT),
                                         tile(zeros + 40, 8, 2, 64, DIST_IN)}) {
                w.submit(earlier);
                w.drain();
                CHECK_OK(w.run(Task(type, {later}, spy)));
            }
}

CHILD_CASE(a_small_copy_passes_one_that_waits_for_room) {
    Worker w(pool(type, 2).set(&Config::staging_bytes, 1 << 20));
    std::vector<char> heap(600 << 10);
    Gate *gate = w.gate();
    int x = 0;
    w.submit(gated(type, gate, {in(heap.data(), heap.size())}));
    for (int i = 0; i < 20; i++) w.submit(nop(type, {in(heap.data(), heap.size())}));
    for (int i = 0; i < 3; i++) CHECK_OK(w.run(increment(type, &x)));
    gate->open();
    CHECK_OK(w.drain());
}

CHILD_CASE(small_copies_do_not_starve_one_that_needs_the_whole_pool) {
    Worker w(pool(type, 2).set(&Config::staging_bytes, 1 << 20).set(&Config::window, 32));
    alignas(64) static char heap[1 << 20];
    Task small(type, {in(heap)}, [](Call) { sleep_us(100); });
    for (int i = 0; i < 20; i++) w.submit(small);
    DistTaskId large = w.submit(nop(type, {in(heap, sizeof heap)}));
    for (int i = 0; w.poll(large) == DIST_NOT_READY; i++) CHECK(i < 20000), w.submit(small);
    CHECK_OK(w.drain());
}

CHILD_CASE(the_copies_of_waiting_groups_hold_up_no_other_task) {
    Worker w(pool(type, 3));
    std::vector<char> heap(1 << 20);
    Gate *gate = w.gate();
    w.submit(gated(type, gate).pin(0));
    gate->await();
    for (int i = 0; i < 20; i++) {
        w.submit(nop(type, {in(heap.data(), heap.size())}).group(3));
        w.submit(nop(type, {in(heap.data(), heap.size())}).group(2).pin(0));
    }
    CHECK_OK(w.run(nop(type, {in(heap.data(), heap.size())})));
    CHECK_OK(w.run(nop(type, {in(heap.data(), heap.size())}).group(2)));
    gate->open();
    CHECK_OK(w.drain());
}
