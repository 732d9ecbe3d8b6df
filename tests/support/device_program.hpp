// Random programs that mix tasks on the host and on devices, with views, reductions, evictions, waits,
// cancels and killed chips. The model runs the same tasks one by one on plain memory. Whatever happens,
// a task that succeeds must have seen the model's bytes, and so must the caller after a wait that succeeds.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <random>

#include "test_device.hpp"

namespace test {

/// Hashes its inputs, and fills its output from the hash, or `adds` to it. tests/device/kernels.c has the same.
struct Mix {
    static uint64_t run(const DistArg &from, const unsigned char *source, const DistArg &to, unsigned char *target, uint64_t hash, bool adds = false) {
        const auto each = [](const DistArg &arg, auto visit) {
            for (size_t row = 0; row < std::max<size_t>(arg.rows, 1); row++)
                for (size_t i = 0; i < arg.bytes; i++) visit(row * arg.stride + i);
        };
        each(from, [&](size_t at) { hash = (hash ^ source[at]) * 0x100000001b3; });
        if (to.access == DIST_INOUT && !adds) each(to, [&](size_t at) { hash = (hash ^ target[at]) * 0x100000001b3; });
        uint64_t state = hash;
        each(to, [&](size_t at) { target[at] = (adds ? target[at] : 0) + ((state = state * 6364136223846793005 + 1) >> 56); });
        return hash;
    }
};

class DeviceProgram {
  public:
    /// Makes a kernel task for `Mix` with these arguments and this salt, for a test that has kernels.
    using MakeKernel = std::function<Task(DistArg from, DistArg to, uint64_t salt)>;
    static constexpr size_t BUFFERS = 5, BYTES = 1024, STEPS = 400;

    /// With `kernel`, the device tasks are kernels. Otherwise they run on the test device.
    DeviceProgram(uint64_t seed, Handle worker, uint32_t chips, bool has_faults, MakeKernel kernel = nullptr)
        : random(seed), worker(worker), chips(chips), has_faults(has_faults), kernel(kernel), heap(BUFFERS * BYTES), model(BUFFERS * BYTES) {
        for (size_t i = 0; i < BUFFERS; i++) buffers[i] = below(2) ? worker.alloc<unsigned char>(BYTES) : &heap[i * BYTES];
        if (below(2)) CHECK_OK(dist_job_create(worker, nullptr, &job));
        view_percent = 40 * below(3), host_percent = 5 + 15 * below(3);
    }
    ~DeviceProgram() { dist_job_destroy(job); }

    void run() {
        for (size_t step = 0; step < STEPS; step++) {
            const uint64_t choice = below(200);
            if (choice < 4) finish_round();
            else if (choice < 10) wait_for_one();
            else if (choice < 13) replay();
            else if (choice < 15) use_temporary();
            else if (choice < 21) sleep_us(below(1000));
            else if (choice < 23 && has_faults) kill_chip();
            else if (choice < 25 && has_faults && !tasks.empty()) cancel();
            else if (choice >= 25 && choice < 30 && !kernel) accumulate();
            else submit(make_op());
        }
        finish_round();
    }

  private:
    struct View {
        size_t buffer, offset, bytes, rows, stride;
    };
    struct Op {
        View from, to;
        uint32_t access;
        uint64_t salt;
    };
    struct Submitted {
        DistTaskId id;
        Op op;
        uint64_t hash;
        /// Where the task notes its hash; NULL if it does not.
        uint64_t *seen;
    };

    std::mt19937_64 random;
    Handle worker;
    uint32_t chips;
    bool has_faults, is_disturbed = false;
    MakeKernel kernel;
    std::vector<unsigned char> heap, model;
    unsigned char *buffers[BUFFERS];
    DistResidence residences[BUFFERS] = {};
    DistJob *job = nullptr;
    uint64_t view_percent, host_percent, *seen = shared<uint64_t>(8 * STEPS), notes = 0;
    std::vector<Submitted> tasks;
    std::vector<std::pair<uint32_t, int32_t>> killed;

    uint64_t below(uint64_t limit) { return random() % limit; }

    static bool is_update(uint32_t access) { return access > DIST_INOUT; }

    View make_view() {
        const size_t buffer = below(BUFFERS), rows = 2 + below(6), row = 1 + below(100), bytes = 1 + below(500);
        if (below(100) >= view_percent) return {buffer, 0, BYTES, 0, 0};
        if (below(3) == 0) return {buffer, below(4) * 256, 256, 0, 0};
        return below(2) ? View{buffer, below(BYTES - bytes), bytes, 0, 0} : View{buffer, below(BYTES - 128 * rows + 1), row, rows, 128};
    }

    Op make_op() { return {make_view(), make_view(), below(3) ? DIST_INOUT : DIST_OUT, random()}; }

    DistArg arg_of(const View &view, uint32_t access, bool is_model = false) {
        DistArg arg = tile((is_model ? &model[view.buffer * BYTES] : buffers[view.buffer]) + view.offset, view.bytes, view.rows, view.stride, DIST_IN);
        return arg.access = access, arg;
    }

    uint64_t run_on_model(const Op &op) {
        const DistArg from = arg_of(op.from, DIST_IN, true), to = arg_of(op.to, op.access, true);
        return Mix::run(from, static_cast<unsigned char *>(from.ptr), to, static_cast<unsigned char *>(to.ptr), op.salt, is_update(op.access));
    }

    /// A task that runs `Mix` somewhere. `note` becomes NULL if it will not note its hash there.
    Task make_task(DistArg from, DistArg to, uint64_t salt, uint64_t *&note, bool is_apart, bool may_fail) {
        const bool is_on_host = below(100) < host_percent, is_later = !kernel && !is_on_host && below(2);
        const bool fails = may_fail && has_faults && below(150) == 0;
        const long delay = below(8) ? 0 : below(300);
        is_disturbed |= fails;
        const DistWorkerType type = is_on_host ? std::array{THREAD, SUB, CHIP}[below(3)] : CHIP;
        // Now and then a task has one argument on either side.
        const uint64_t sides = is_on_host ? 0 : is_apart && below(10) == 0 ? 1 + below(2) : 3;
        uint64_t *const slot = note;
        const bool adds = is_update(to.access);
        Task task(type, {sides & 1 ? on_device(from) : from, sides & 2 ? on_device(to) : to}, [=](Call call) {
            const auto work = [=, from = call->args[0], to = call->args[1]](const std::atomic<bool> &) {
                if (delay) sleep_us(delay);
                const uint64_t hash = Mix::run(from, TestDevice::bytes_of(from), to, TestDevice::bytes_of(to), salt + fails, adds);
                if (slot) *slot = hash;
                return fails ? DIST_TOKEN_FAILED : DIST_TOKEN_DONE;
            };
            return is_later ? (TestDevice::here().launch(call, work), 0) : int(work(std::atomic<bool>()));
        });
        if (kernel && !is_on_host) task = kernel(from, to, salt), note = nullptr;
        if ((is_later || (kernel && !is_on_host)) && below(4)) task = streamed(task);
        if (type == CHIP && below(8) == 0) task.pin(below(chips));
        if (is_apart && to.access == DIST_OUT && below(4) == 0) task.retries(1);
        return below(60) ? task : task.priority(1);
    }

    void submit(const Op &op) {
        uint64_t *note = &seen[notes++];
        Task task = make_task(arg_of(op.from, DIST_IN), arg_of(op.to, op.access), op.salt, note, op.from.buffer != op.to.buffer, true);
        if (below(12) == 0) task.on_complete([](void *, DistTaskId, DistStatus, const char *) {}, nullptr);
        tasks.push_back({worker.submit(task.job(job)), op, run_on_model(op), note});
    }

    /// Submits tasks that commute on the same bytes, or reduce into them.
    void accumulate() {
        const View to = make_view();
        const uint32_t access = below(2) ? uint32_t(DIST_COMMUTE) : DIST_ACCESS_REDUCE(DIST_UINT8, DIST_OP_SUM);
        for (uint64_t left = 2 + below(6); left; left--)
            if (const View from = make_view(); from.buffer != to.buffer) submit({from, to, access, random()});
    }

    /// Captures some tasks, and launches them twice.
    void replay() {
        std::vector<Op> ops(1 + below(5));
        CHECK_OK(dist_worker_capture_begin(worker));
        for (Op &op : ops) {
            uint64_t *note = nullptr;
            op = make_op();
            worker.submit(make_task(arg_of(op.from, DIST_IN), arg_of(op.to, op.access), op.salt, note, false, false));
        }
        DistGraph *graph;
        CHECK_OK(dist_worker_capture_end(worker, &graph));
        for (int launch = 0; launch < 2; launch++) {
            DistTaskId id;
            CHECK_OK(dist_graph_launch(graph, Task().job(job).get(), nullptr, 0, &id));
            for (const Op &op : ops) tasks.push_back({id, op, run_on_model(op), nullptr});
        }
        dist_graph_destroy(graph);
    }

    /// Passes bytes through a buffer that is freed at once.
    void use_temporary() {
        const Op op = make_op();
        unsigned char plain[256], *buffer = worker.alloc<unsigned char>(sizeof plain);
        uint64_t *note = nullptr;
        worker.submit(make_task(arg_of(op.from, DIST_IN), out(buffer, sizeof plain), 1, note, true, false).job(job));
        const DistTaskId id = worker.submit(make_task(in(buffer, sizeof plain), arg_of(op.to, op.access), 2, note, true, false).job(job));
        CHECK_OK(dist_worker_free(worker, buffer));
        const DistArg from = arg_of(op.from, DIST_IN, true), to = arg_of(op.to, op.access, true);
        Mix::run(from, static_cast<unsigned char *>(from.ptr), out(plain, sizeof plain), plain, 1);
        tasks.push_back({id, op, Mix::run(in(plain, sizeof plain), plain, to, static_cast<unsigned char *>(to.ptr), 2), nullptr});
    }

    void kill_chip() {
        int32_t pid;
        is_disturbed = true;
        const uint32_t chip = below(chips);
        if (dist_worker_child_pid(worker, CHIP, chip, &pid) != DIST_OK) return;
        kill(pid, SIGKILL);
        killed.push_back({chip, pid});
    }

    void cancel() {
        is_disturbed = true;
        CHECK_OK(dist_worker_cancel(worker, tasks[tasks.size() - 1 - below(std::min<size_t>(tasks.size(), 8))].id));
    }

    void check_view(const View &view) {
        for (size_t row = 0; row < std::max<size_t>(view.rows, 1); row++) {
            const size_t at = view.offset + row * view.stride;
            if (std::memcmp(buffers[view.buffer] + at, &model[view.buffer * BYTES + at], view.bytes))
                FAIL("buffer %zu differs from the model within %zu bytes at %zu", view.buffer, view.bytes, at);
        }
    }

    static std::bitset<BYTES> bytes_of(const View &view) {
        std::bitset<BYTES> all;
        for (size_t row = 0; row < std::max<size_t>(view.rows, 1); row++) all |= ~std::bitset<BYTES>() >> (BYTES - view.bytes) << (view.offset + row * view.stride);
        return all;
    }

    /// Looks at all bytes whose latest writers come before task `last` in the graph, or are that task.
    void check_covered(size_t last) {
        // Those that the covered tasks use, and those that are not to be looked at.
        std::bitset<BYTES> used[BUFFERS], open[BUFFERS];
        for (size_t at = tasks.size(); at--;) {
            const Op &op = tasks[at].op;
            const std::bitset<BYTES> written = bytes_of(op.to);
            const bool is_covered = at == last || (at < last && (used[op.to.buffer] & written).any());
            if (!is_covered) open[op.to.buffer] |= written;
            if (is_covered) used[op.from.buffer] |= bytes_of(op.from);
            // It does not follow the other members of its set.
            if (is_covered && !is_update(op.access)) used[op.to.buffer] |= written;
        }
        for (size_t i = 0; i < BUFFERS; i++)
            for (size_t at = 0; at < BYTES && residences[i] != DIST_RESIDENCE_RESIDENT; at++)
                if (!open[i][at] && buffers[i][at] != model[i * BYTES + at]) FAIL("buffer %zu differs from the model at %zu", i, at);
    }

    /// Waits for a recent task, and looks at what that gives back to the caller.
    void wait_for_one() {
        if (tasks.empty()) return;
        const auto task = tasks.end() - 1 - below(std::min<size_t>(tasks.size(), 4));
        const DistStatus status = worker.wait(task->id);
        if (status != DIST_OK) return check_failure(status), finish_round(true);
        const size_t buffer = task->op.to.buffer;
        const auto writes_it = [&](const Submitted &it) { return it.op.to.buffer == buffer; };
        if (!is_disturbed) check_covered(task - tasks.begin());
        else if (residences[buffer] != DIST_RESIDENCE_RESIDENT && task->op.access != DIST_COMMUTE && std::none_of(task + 1, tasks.end(), writes_it)) check_view(task->op.to);
    }

    void check_failure(DistStatus status) {
        CHECK(status != DIST_NOT_READY || !std::fprintf(stderr, "%s\n", dump().c_str()));
        if (!is_disturbed) CHECK_OK(status);
    }

    std::string dump() {
        std::string text;
        dist_worker_dump(worker, [](void *to, const char *text, size_t) { *static_cast<std::string *>(to) = text; }, &text);
        return text;
    }

    /// Waits for all, compares, and gives the buffers new values and residences.
    void finish_round(bool has_failed = false) {
        const auto note = [&](DistStatus status) {
            if (status != DIST_OK) check_failure(status), has_failed = true;
        };
        // A death that is noticed only in the next round would disturb that too.
        for (const auto &[chip, pid] : killed) EVENTUALLY(worker.pid(CHIP, chip) != pid);
        note(job ? dist_job_wait(job, PATIENCE_MS) : worker.drain());
        for (size_t i = 0; i < BUFFERS; i++) note(dist_worker_set_residence(worker, buffers[i], BYTES, DIST_RESIDENCE_HOME));
        for (const Submitted &task : tasks) {
            const DistStatus status = worker.poll(task.id);
            if (status == DIST_OK && task.seen && *task.seen != task.hash) FAIL("task %zu of the round saw other bytes", &task - &tasks[0]);
            if (status != DIST_OK) CHECK(has_failed);
        }
        for (size_t i = 0; i < BUFFERS; i++) {
            if (!has_failed) check_view({i, 0, BYTES, 0, 0});
            if (has_failed || below(2))
                for (size_t at = 0; at < BYTES; at++) buffers[i][at] = model[i * BYTES + at] = random();
            residences[i] = DistResidence(below(2) ? 0 : below(3));
            CHECK_OK(dist_worker_set_residence(worker, buffers[i], BYTES, residences[i]));
        }
        tasks.clear(), killed.clear(), is_disturbed = false;
    }
};

/// Calls `check` with each of `count` seeds, or with the one that DISTWORKER_TEST_SEED names.
inline void for_each_seed(uint64_t first, uint64_t count, const std::function<void(uint64_t)> &check) {
    // A panic on a thread of the library would otherwise show only as a hang.
    const auto fail_on_panic = [](void *, int32_t, const char *line) { if (std::strstr(line, "panicked")) FAIL("%s", line); };
    CHECK_OK(dist_set_log_sink(fail_on_panic, nullptr, DIST_LOG_ERROR));
    if (const char *only = std::getenv("DISTWORKER_TEST_SEED")) first = std::strtoull(only, nullptr, 10), count = 1;
    for (uint64_t seed = first; seed < first + count; seed++) {
        std::snprintf(context, sizeof context, "DISTWORKER_TEST_SEED=%llu", static_cast<unsigned long long>(seed));
        check(seed);
    }
}

}  // namespace test
