// DIST_CONFIG_CHECK_WRITES catches a wrong declaration, and never a right one.
#include "abuse.hpp"

namespace {

Config checked(DistWorkerType type, uint32_t children = 1) {
    return pool(type, children).set(&Config::flags, DIST_CONFIG_CHECK_WRITES);
}

/// Changes the byte `offset` bytes from the start of argument 1, which is `target`.
Task poke(DistWorkerType type, const int *first, DistArg target, ptrdiff_t offset) {
    return Task(type, {in(first), target}, [offset](Call call) { ++arg<volatile char>(call, 1)[offset]; });
}

void check_caught(Handle w, const Task &task, const char *words, Here here = {}) {
    w.submit(task, here);
    check_status(w.drain(), DIST_TASK_FAILED, "the stray write", here.file, here.line);
    for (const char *part : {"closure", words}) check_contains(dist_last_error(), part, here.file, here.line);
    check_usable(w, DistWorkerType(task.raw.worker_type), here);
}

}  // namespace

CHILD_CASE(an_input) {
    Worker w(checked(type));
    int *first = w.alloc();
    char *bytes = w.alloc<char>(20000);
    for (ptrdiff_t offset : {0, 10000, 19999}) check_caught(w, poke(type, first, in(bytes, 20000), offset), "argument 1");
}

CHILD_CASE(past_either_end) {
    Worker w(checked(type));
    int *first = w.alloc();
    char *middle = w.alloc<char>(1 << 18) + (1 << 17);
    char *page = middle - uintptr_t(middle) % 65536;
    for (char *start : {page, page + 101})
        for (size_t bytes : {size_t(3), size_t(65536)})
            for (ptrdiff_t offset : {ptrdiff_t(-1), ptrdiff_t(bytes)}) {
                note("%zu bytes from %td, written at %td", bytes, start - page, offset);
                check_caught(w, poke(type, first, inout(start, bytes), offset), "argument 1");
            }
}

CASE(between_rows) {
    Worker w(checked(SUB));
    int *first = w.alloc();
    char *matrix = w.alloc<char>(100000);
    for (size_t stride : {size_t(16), size_t(20000)}) {
        DistArg rows = tile(matrix, 8, 4, stride, DIST_INOUT);
        CHECK_OK(w.run(poke(SUB, first, rows, 2 * stride + 7)));
        check_caught(w, poke(SUB, first, rows, 2 * stride + 8), "argument 1");
        check_caught(w, poke(SUB, first, rows, stride + stride / 2 + 1), "argument 1");
    }
}

CASE(an_undeclared_buffer) {
    Worker w(checked(SUB));
    int *declared = w.alloc(), *near = w.alloc(), *far = w.alloc(1 << 20) + (1 << 19);
    for (int *stray : {near, far}) {
        check_caught(w, Task(SUB, {inout(declared)}, [stray](Call) { ++*stray; }), "declare");
        // What an earlier task declared is no excuse.
        CHECK_OK(w.run(Task(SUB, {inout(stray)}, [stray](Call) { ++*stray; })));
        check_caught(w, Task(SUB, {}, [stray](Call) { ++*stray; }), "declare");
    }
}

CASE(staged_memory) {
    Worker w(checked(SUB));
    int first = 0;
    char bytes[128] = {};
    check_caught(w, poke(SUB, &first, in(bytes, 100), 50), "argument 1");
    check_caught(w, poke(SUB, &first, inout(bytes, 100), 100), "argument 1");
    for (char byte : bytes) CHECK_EQ(byte, 0);
}

CASE(by_the_environment_and_in_spawned_children) {
    setenv("DISTWORKER_CHECK_WRITES", "1", 1);
    Worker w(spawning(pool(SUB, 1)), UNSTARTED);
    int32_t add_one = w.add("add_one", plugin("add_one"));
    w.init();
    int *value = w.alloc();
    CHECK_OK(w.run(Task(SUB, add_one, {inout(value)})));
    CHECK_ERROR(w.run(Task(SUB, add_one, {in(value)})), DIST_TASK_FAILED, "add_one");
    CHECK_CONTAINS(dist_last_error(), "argument 0");
}

CASE(a_crash_is_still_a_crash) {
    Worker w(checked(SUB));
    void *forbidden = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Task task(SUB, {}, [forbidden](Call) {
        munmap(forbidden, 1);
        *static_cast<volatile char *>(forbidden) = 1;
    });
    CHECK_ERROR(w.run(task), DIST_WORKER_DIED, "SIGSEGV");
}

// Four children, a thread and the host all write the same pages and cache lines at the same time.
CASE(no_false_alarm_beside_neighbours) {
    constexpr size_t WIDTH = 3, COLUMNS = 6, STRIDE = WIDTH * COLUMNS, ROWS = 500;
    Count *barriers = shared<Count>(40);
    Worker w(checked(SUB, 4));
    char *matrix = w.alloc<char>(STRIDE * ROWS);
    auto add_to_column = [](char *column, Count *barrier) {
        barrier[0].meet(COLUMNS);
        for (size_t row = 0; row < ROWS; row++)
            for (size_t i = 0; i < WIDTH; i++) column[row * STRIDE + i]++;
        barrier[1].meet(COLUMNS);
    };
    for (Count *barrier = barriers; barrier < barriers + 40; barrier += 2) {
        for (uint32_t column = 0; column < 5; column++)
            w.submit(Task(column < 4 ? SUB : THREAD, {tile(matrix + column * WIDTH, WIDTH, ROWS, STRIDE, DIST_INOUT)},
                          [=](Call call) { add_to_column(arg<char>(call), barrier); })
                         .pin(column % 4));
        add_to_column(matrix + 5 * WIDTH, barrier);
        CHECK_OK(w.drain());
    }
    for (size_t i = 0; i < STRIDE * ROWS; i++) CHECK_EQ(matrix[i], 20);
}

CASE(no_false_alarm_on_right_programs) {
    Worker w(checked(SUB, 3));
    int *values = w.alloc(3000), staged[3] = {};
    // An input that is also declared as written.
    for (int *base : {values, staged})
        w.submit(Task(SUB, {in(base, 3), inout(base + 1)}, [](Call call) { ++arg(call)[1]; }));
    // Members that share an argument.
    for (int *base : {values, staged})
        w.submit(Task(SUB, {inout(base, 3)}, [](Call call) { arg(call)[call->rank] += 10; }).group(3));
    // A write by the kernel, and one by another thread.
    w.submit(Task(SUB, {out(values + 3, 2000)}, [](Call call) {
        int zero = open("/dev/zero", O_RDONLY);
        CHECK_EQ(read(zero, arg(call), 2000 * sizeof(int)), 2000 * sizeof(int));
        close(zero);
    }));
    w.submit(Task(SUB, {out(values + 2999)}, [](Call call) { Thread([=] { *arg(call) = 5; }).join(); }));
    // New buffers, and memory of the caller's own.
    CHECK_OK(dist_worker_scope_begin(w));
    for (size_t bytes = 1; bytes < 20000; bytes *= 3)
        w.submit(Task(SUB, {fresh(bytes)}, [bytes](Call call) { std::memset(arg(call), 1, bytes); }));
    CHECK_OK(dist_worker_scope_end(w));
    w.submit(Task(SUB, {no_copy(inout(values + 2998))}, [](Call call) { *arg(call) = 6; }));
    CHECK_OK(w.drain());
    for (int *base : {values, staged}) CHECK(base[0] == 10 && base[1] == 11 && base[2] == 10);
    CHECK(values[2998] == 6 && values[2999] == 5);
}
